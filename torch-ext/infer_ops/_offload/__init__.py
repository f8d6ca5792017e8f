"""Attention over keys and values in host memory: `plan` sizes the chunks, `staging` copies them, `stream` attends.

A block is a run of queries, and a chunk a run of keys. The carry is a block's fp32 result over the chunks so far.
"""
