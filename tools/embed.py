#!/usr/bin/env python3
"""The same as `facenoise embed`."""

from facenoise.cli import main

if __name__ == "__main__":
    main("embed")
