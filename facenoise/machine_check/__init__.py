"""What `facenoise doctor` checks."""
