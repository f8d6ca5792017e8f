"""The ways in which keys and values can be stored."""
