#!/usr/bin/env python3
"""The same as `facenoise overlap`."""

from facenoise.cli import main

if __name__ == "__main__":
    main("overlap")
