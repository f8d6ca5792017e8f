"""Triton and Gluon kernels. Nothing here imports torch, and nothing is imported before its first launch."""
