"""Sizes that several families share, and arithmetic on sizes."""

MAX_TREE_TOKENS = 64  # the nodes of a draft tree: one for each bit of a word of its mask


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
