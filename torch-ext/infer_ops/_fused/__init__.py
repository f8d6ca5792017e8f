"""The rest of a decoder layer: norms, rotary embedding, activations, products for few rows, and experts."""
