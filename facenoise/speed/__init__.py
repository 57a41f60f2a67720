"""What `facenoise benchmark` measures."""
