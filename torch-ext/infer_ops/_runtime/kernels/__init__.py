"""Records and functions that the kernels of all families share."""
