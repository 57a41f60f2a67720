"""Opens any model as an embedder, embeds a data set with it, and caches the results."""
