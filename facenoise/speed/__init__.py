"""The speed test, which `facenoise benchmark` runs."""
