"""Turns a recipe into a finished run folder, and runs grids of recipes."""
