"""Attention over keys and values in host memory: `plan` sizes the chunks, `staging` copies them, `stream` attends."""
