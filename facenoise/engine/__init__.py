"""The training loop and what it stores. It knows no method."""
