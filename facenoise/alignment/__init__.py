"""Turns raw photos into aligned face crops."""
