"""Applies an audit, a user's decisions and an overlap to a data set."""
