"""Scoring keys, selecting the best, and compacting them."""
