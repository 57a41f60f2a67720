"""Writes the HTML pages and plots, and serves the review. The pages' templates and scripts are in pages/."""
