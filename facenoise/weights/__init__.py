"""Files of weights: checkpoints, other trainers' files, and pretrained models to download."""
