"""The decoding loop. It knows nothing of transformers: a model is a function from a `Step` to logits.

Read `loop` first. A scheduler plans each step over a store, `runner` runs it, and `sampler` picks its tokens.
"""
