#!/usr/bin/env python3
"""The same as `facenoise audit`."""

from facenoise.cli import main

if __name__ == "__main__":
    main("audit")
