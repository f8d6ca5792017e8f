"""The Gluon kernel for prefill on Hopper."""
