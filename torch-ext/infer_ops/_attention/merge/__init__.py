"""Merges the results of attention over separate keys."""
