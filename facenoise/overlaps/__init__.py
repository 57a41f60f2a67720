"""Finds the people and the pictures that two data sets share."""
