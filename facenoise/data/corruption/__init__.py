"""Injects label noise for experiments, and records the true labels."""
