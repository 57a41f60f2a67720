"""Readers and writers for the file formats of data sets."""
