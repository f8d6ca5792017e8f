"""Functions that several attention kernels call."""
