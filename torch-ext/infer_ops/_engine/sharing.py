"""Finds the prefixes that the prompts of one call have in common."""

import hashlib
from typing import NamedTuple

import numpy as np

from .request import Request, Variant

WORTH_WAITING = 8  # shared tokens. For fewer, a request does not wait for another to compute them


class Lead(NamedTuple):
    shared: int  # the longest prefix that an earlier request has too
    request: Request | None  # the one that will compute it


def page_keys(request: Request, end: int) -> np.ndarray:
    """One int64 for each of the first `end` tokens. Where two prefixes have equal keys, their KV is equal too."""
    keys = np.array(request.tokens[:end], np.int64)
    if request.prompt_salt is not None:
        keys[: request.prompt_length] ^= request.prompt_salt[:end]
    start = 0
    while start < end:
        stop = min(request.variant_end(start), end)
        keys[start:stop] ^= salt_of(request.variant(start))
        start = stop
    return keys


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def order_for_sharing(requests: list[Request]) -> tuple[list[Request], dict[Request, Lead]]:
    """Sorts the requests, so that those with a common prefix are neighbours, and notes where each branches off."""
    keys = {request: page_keys(request, request.prompt_length) for request in requests}
    ordered = sorted(
        requests, key=lambda request: (request.variant(0).rope_length, request.adapter or "", keys[request].tobytes())
    )
    leads: dict[Request, Lead] = {}
    trunk: list[Request] = []  # the earlier requests that each compute a further part of the latest one's prompt
    for request in ordered:
        shared = 0
        if trunk:
            shared = common_length(keys[trunk[-1]], keys[request][:-1])  # its last token gives its first logits
        while trunk and leads[trunk[-1]].shared >= shared:
            trunk.pop()
        leader = None
        if trunk and shared >= min(WORTH_WAITING, request.prompt_length - 1):
            leader = trunk[-1]
            leader.branch_points.append(shared)
        leads[request] = Lead(shared, leader)
        trunk.append(request)
    return ordered, leads


def salt_of(variant: Variant) -> int:
    """The same in every process, since keys are saved with a cache."""
    if variant == Variant():
        return 0
    return digest_of(f"{variant.adapter} {variant.rope_length}".encode())


def digest_of(data: bytes) -> int:
    """A hash that fits an int64."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little", signed=True)
