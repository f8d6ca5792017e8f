"""What flash-attn 2, FlashAttention-3 and their forks share: options, and the calls that those lead to."""
