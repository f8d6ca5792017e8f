"""Removing padding from a batch, and putting it back."""
