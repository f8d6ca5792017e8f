"""The kernels of the fused ops."""
