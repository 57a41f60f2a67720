"""Tensor maths that knows nothing of images, files of faces or training."""
