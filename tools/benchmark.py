#!/usr/bin/env python3
"""The same as `facenoise benchmark`."""

from facenoise.cli import main

if __name__ == "__main__":
    main("benchmark")
