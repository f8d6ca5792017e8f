"""The Triton attention kernel, which runs on every card."""
