"""Data sets as files on disk."""
