"""Decode and verification over a 4-bit cache, in Triton, on every card."""
