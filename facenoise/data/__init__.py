"""Data sets: reading, writing, corrupting, splitting and loading them."""
