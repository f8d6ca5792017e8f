"""The portable attention kernel, and the kernels that merge its states."""
