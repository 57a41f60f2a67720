"""A run from its recipe to its folder, grids of runs, and the speed test."""
