"""Chooses a kernel, tiles and splits for an attention call, and launches it."""
