"""The methods that a recipe can name."""

from facenoise.methods.arcface import ArcFace
from facenoise.methods.extended_t import ExtendedT

__all__ = ["ArcFace", "ExtendedT"]
