#!/usr/bin/env python3
"""This script runs `facenoise overlap`."""

from facenoise.cli import main

if __name__ == "__main__":
    main("overlap")
