"""Triton and Gluon kernels for attention."""
