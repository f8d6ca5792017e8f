"""Scores keys, and finds the best of them."""
