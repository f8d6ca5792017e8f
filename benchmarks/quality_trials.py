"""Tries every press on one text. The model reads it once for all of them, and then goes on with a row for each."""

import contextlib
import contextvars
import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from .llama import cache_keyword

WHOLE = "No compression"


class Outcome(NamedTuple):
    loss: float  # the mean over the scored tokens
    is_exact: bool  # each was the model's first choice


def presses(ops: Any, model: Any, tokenizer: Any, tokens: int, share: float) -> dict[str, Any]:
    """Windows and chunks are in proportion to the context's `tokens`. At 2,048, SnapKV's is its default."""
    ratio = 1 - share
    window = max(tokens // 32, 2)
    snap = ops.SnapKVPress(ratio, window)
    key_diff = ops.KeyDiffPress(ratio)
    expected = ops.ExpectedAttentionPress(ratio)
    layers = model.config.num_hidden_layers
    rising = (1 - share * torch.linspace(0.5, 1.5, layers)).clamp_min(0).tolist()
    halfway = 1 - share**0.5
    first_half = ops.SnapKVPress(halfway, window)
    pyramid = ops.PyramidKVPress(ratio, window, beta=4)
    _share_scores(snap, first_half, pyramid)
    _share_scores(expected)
    return {
        WHOLE: ops.KnormPress(),
        "Random": ops.RandomPress(ratio),
        "Knorm": ops.KnormPress(ratio),
        "KeyDiff": key_diff,
        "StreamingLLM": ops.StreamingLLMPress(ratio),
        "SnapKV": snap,
        "TOVA": ops.TOVAPress(ratio),
        "ExpectedAttention": expected,
        "ObservedAttention": ops.ObservedAttentionPress(ratio),
        "PyramidKV": pyramid,
        "KVzip": ops.KVzipPress(ratio, tokenizer=tokenizer),
        "AdaKV(SnapKV)": ops.AdaKVPress(snap),
        "AdaKV(KeyDiff)": ops.AdaKVPress(key_diff),
        "AdaKV(ExpectedAttention)": ops.AdaKVPress(expected),
        "CriticalKV(SnapKV)": ops.CriticalKVPress(snap),
        "CriticalAdaKV(SnapKV)": ops.CriticalAdaKVPress(snap),
        "PerLayerCompression(SnapKV)": ops.PerLayerCompressionPress(snap, rising),
        "Block(KeyDiff)": ops.BlockPress(key_diff, tokens // 4),
        "Chunk(KeyDiff)": ops.ChunkPress(key_diff, tokens // 4),
        "ChunkKV(SnapKV)": ops.ChunkKVPress(snap, window),
        "Composed(SnapKV, KeyDiff)": ops.ComposedPress([first_half, ops.KeyDiffPress(halfway)]),
        "KeyRerotation(SnapKV)": ops.KeyRerotationPress(snap),
    }


def _share_scores(*scorers: Any) -> None:
    """They score alike, and several presses hold each. So a layer is scored once for all."""
    score = scorers[0].score
    latest: dict[str, Tensor] = {}

    def once(module: Any, hidden_states: Tensor, keys: Tensor, *rest: Any) -> Tensor:
        if latest.get("keys") is not keys:
            latest.update(keys=keys, scores=score(module, hidden_states, keys, *rest))
        return latest["scores"]

    for scorer in scorers:
        scorer.score = once


def trials(
    ops: Any, model: Any, presses: dict[str, Any], text: list[int], cuts: list[int], scored: int
) -> list[dict[str, Outcome]]:
    """For each cut, how well the model predicts the last `scored` tokens once those before the cut are compressed."""
    ids = torch.tensor(text, device=model.device)
    scene_class = importlib.import_module(f"{ops.__name__}.presses._scene").Scene
    scenes = []

    class Recorder(ops.BasePress):
        def compress(self, *arguments: Any) -> Any:
            scenes.append(scene_class(*arguments))
            return scenes[-1].keys, scenes[-1].values

    results = []
    with Recorder()(model):
        model(ids[None, : max(cuts)], logits_to_keep=1)
        for cut in cuts:
            acting = [press._for_prompt(model, lambda cut=cut: [ids[:cut]]) for press in presses.values()]
            shown = [scene.of_row(0, slice(cut), slice(cut)) for scene in scenes]
            layers = [_stacked([press._apply(scene).aligned_right() for press in acting]) for scene in shown]
            results.append(dict(zip(presses, _judge(model, layers, ids, cut, scored), strict=True)))
    return results


class Layer(NamedTuple):
    keys: Tensor  # [presses, Hkv, n, D]
    values: Tensor
    is_kept: Tensor  # [presses, Hkv, n]


def _stacked(rows: list[Any]) -> Layer:
    def joined(tensors: list[Tensor]) -> Tensor:
        by_token = [tensor[0].transpose(0, 1) for tensor in tensors]
        return torch.nn.utils.rnn.pad_sequence(by_token, batch_first=True).transpose(1, 2)

    masks = [torch.ones_like(row.places, dtype=torch.bool) if row.mask is None else row.mask for row in rows]
    return Layer(joined([row.keys for row in rows]), joined([row.values for row in rows]), joined(masks))


def _judge(model: Any, layers: list[Layer], ids: Tensor, cut: int, scored: int) -> list[Outcome]:
    later = ids[cut:-1].expand(len(layers[0].keys), -1)
    tokens = later.shape[1]
    causal = torch.ones(tokens, tokens, dtype=torch.bool, device=ids.device).tril()

    def with_own_mask(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_kept = layers[module.layer_idx].is_kept.repeat_interleave(module.num_key_value_groups, 1)
        earlier = is_kept[:, :, None].expand(-1, -1, tokens, -1)
        return args, kwargs | {"attention_mask": torch.cat([earlier, causal.expand(*earlier.shape[:3], -1)], 3)}

    options = {cache_keyword(model): DynamicCache([layer[:2] for layer in layers]), "logits_to_keep": scored}
    positions = torch.arange(cut, cut + tokens, device=ids.device)[None]
    with contextlib.ExitStack() as hooks:
        for layer in model.model.layers:
            hooks.enter_context(layer.self_attn.register_forward_pre_hook(with_own_mask, with_kwargs=True))
        logits = contextvars.Context().run(model, later, position_ids=positions, **options).logits  # outside the block
    return [outcome_of(row, ids[-scored:]) for row in logits]


def outcome_of(logits: Tensor, targets: Tensor) -> Outcome:
    loss = torch.nn.functional.cross_entropy(logits.float(), targets)
    return Outcome(float(loss), bool((logits.argmax(1) == targets).all()))
