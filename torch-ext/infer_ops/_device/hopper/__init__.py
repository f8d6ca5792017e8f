"""The warp-specialised attention kernel for Hopper, in Gluon."""
