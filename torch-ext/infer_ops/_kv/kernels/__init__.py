"""Triton kernels for the paged KV cache."""
