"""Pair verification: benchmarks, the models that they test, and the figures."""
