"""Turns checked calls into kernel launches. Triton is imported at the first launch, never at load."""
