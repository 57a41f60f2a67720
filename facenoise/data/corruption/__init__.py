"""Label noise that experiments inject, with a record of the truth."""
