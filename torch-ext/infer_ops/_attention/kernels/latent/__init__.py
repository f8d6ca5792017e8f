"""The Gluon kernel for multi-head latent attention (MLA) on Hopper."""
