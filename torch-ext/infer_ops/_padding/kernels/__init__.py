"""The Triton kernel that moves tokens."""
