"""User code that samples, verifies and pads. It is never run: mypy checks that each result has its exact type."""

from torch import Tensor
from typing_extensions import assert_type

import infer_ops as ops
from infer_ops.compat.flashinfer import sampling as flashinfer

Two = tuple[Tensor, Tensor]
Three = tuple[Tensor, Tensor, Tensor]
Four = tuple[Tensor, Tensor, Tensor, Tensor]


def sample(logits: Tensor, flag: bool) -> None:
    assert_type(ops.filter_logits(logits, 0.7, top_k=50), Tensor)
    assert_type(ops.sample(logits, 0.7, top_p=0.9, seed=1), Tensor)
    assert_type(ops.sample(logits, return_details=False), Tensor)
    assert_type(ops.sample(logits, return_details=True, top_n=5), ops.SampleDetails)
    assert_type(ops.sample(logits, return_details=flag), Tensor | ops.SampleDetails)


def verify(target: Tensor, draft: Tensor, tokens: Tensor, mask: Tensor, flag: bool) -> None:
    assert_type(ops.verify(target, draft, tokens), Two)
    assert_type(ops.verify(target, None, tokens, return_valid=True), Three)
    assert_type(ops.verify(target, draft, tokens, return_valid=flag), Two | Three)
    assert_type(ops.verify_tree(target, tokens, mask, 0.0), Three)
    assert_type(ops.verify_tree(target, tokens, mask, return_valid=True), Four)
    assert_type(ops.verify_tree(target, tokens, mask, return_valid=flag), Three | Four)


def sample_as_flashinfer(rows: Tensor, flag: bool) -> None:
    assert_type(flashinfer.sampling_from_logits(rows), Tensor)
    assert_type(flashinfer.top_k_top_p_sampling_from_logits(rows, 5, 0.9), Tensor)
    assert_type(flashinfer.sampling_from_probs(rows), Tensor)
    assert_type(flashinfer.sampling_from_probs(rows, return_valid=True), Two)
    assert_type(flashinfer.sampling_from_probs(rows, None, True, None, False, 1, 0, flag), Tensor | Two)
    assert_type(flashinfer.top_k_sampling_from_probs(rows, 5), Tensor)
    assert_type(flashinfer.top_k_sampling_from_probs(rows, 5, return_valid=True), Two)
    assert_type(flashinfer.top_p_sampling_from_probs(rows, 0.9), Tensor)
    assert_type(flashinfer.top_p_sampling_from_probs(rows, 0.9, return_valid=True), Two)
    assert_type(flashinfer.min_p_sampling_from_probs(rows, 0.1), Tensor)
    assert_type(flashinfer.min_p_sampling_from_probs(rows, 0.1, return_valid=True), Two)
    assert_type(flashinfer.top_k_top_p_sampling_from_probs(rows, 5, 0.9), Tensor)
    assert_type(flashinfer.top_k_top_p_sampling_from_probs(rows, 5, 0.9, return_valid=True), Two)


def pad(hidden: Tensor, ids: Tensor, lengths: Tensor) -> None:
    assert_type(ops.pad(ops.unpad(hidden, lengths).tokens, lengths), Tensor)
    assert_type(ops.get_padding_offset(ids, lengths, 8), tuple[Tensor, Tensor, Tensor, Tensor, Tensor])
