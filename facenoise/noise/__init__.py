"""From embeddings and labels to the probability that each label is wrong."""
