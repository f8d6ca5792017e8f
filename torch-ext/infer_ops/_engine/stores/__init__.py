"""The places where keys and values live between steps. `base.Store` is what they have in common."""
