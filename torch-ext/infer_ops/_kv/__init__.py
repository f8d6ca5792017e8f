"""The paged KV cache: finding a token's page, and writing to it."""
