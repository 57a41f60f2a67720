"""The backbones, the heads and the margins."""
