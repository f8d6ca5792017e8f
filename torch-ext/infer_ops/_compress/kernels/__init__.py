"""Triton kernels for compression."""
