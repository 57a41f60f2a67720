"""The noise model, which turns embeddings and labels into the probability that each label is wrong.

`estimate.py` runs the steps, and docs/noise-model.md explains them.
"""
