"""Judging labels from embeddings, and the files that hold the verdicts."""
