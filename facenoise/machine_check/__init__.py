"""The checks that `facenoise doctor` runs."""
