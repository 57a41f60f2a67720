#!/usr/bin/env python3
"""This script runs `facenoise export`."""

from facenoise.cli import main

if __name__ == "__main__":
    main("export")
