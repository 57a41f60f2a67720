"""Reads, writes, corrupts, splits and loads data sets."""
