"""Pair verification: reading benchmarks as pair sets, embedding their images, and scoring the pairs."""
