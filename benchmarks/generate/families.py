"""The decode steps of hybrids, of models that share KV, and of models that have read an image."""

import gc
from typing import Any

import torch
from torch import Tensor

from .. import shapes, timing
from ..report import markdown
from . import calls
from .calls import show
from .peers import Peers, cell

SHAPES = [shapes.QWEN3_5, shapes.GPT_OSS, shapes.GEMMA_4]
# With random weights, gpt-oss has near ties between large experts, and Gemma 4's unscaled attention between keys.
SENSITIVE_TO_ROUNDING = shapes.GPT_OSS.name, shapes.GEMMA_4.name
TOKENS = 512
IMAGE_SIDE = 32  # in tokens
TEXT_AROUND_IMAGE = 16
NEW_TOKENS = 48
ROUNDS = 3
NOTE = """\
Times are in ms, for one row after a prompt of {tokens:,} tokens. A step is the median gap between tokens, when warm.
The floor is the time to read the weights, the recurrent state and the KV once, at {rate:,.0f} GB/s: the rate of a large
sum in this run. Only the chosen experts count, and only the keys within a window. All weights are in bf16.
"""


def families(ops: Any, peers: Peers) -> str:
    """Decoding with hybrids, shared KV and images"""
    rate = timing.ceilings().nbytes
    lines = [show("Shape", "Floor", "Our step", "Floor / ours", "Our first token", "Layers fused whole")]
    for shape in SHAPES:
        lines.append(_against_the_floor(ops, shape, rate))
        gc.collect()
        torch.cuda.empty_cache()
    return "\n".join([markdown(lines), NOTE.format(tokens=TOKENS, rate=rate / 1e3), _after_an_image(ops)])


def _against_the_floor(ops: Any, shape: shapes.Shape, rate: float) -> list[str]:
    model = shapes.build(shape)
    ids = shapes.prompts(model, 1, TOKENS)
    first, *warm = (calls.run(model, ids, NEW_TOKENS, custom_generate=ops.hf.generate) for _ in range(1 + ROUNDS))
    check = calls.check_mean if shape.name in SENSITIVE_TO_ROUNDING else calls.check
    check(model, first.sequences, NEW_TOKENS)
    run = calls.medians(warm)
    ops.hf.release(model)
    floor = shapes.step_bytes(model, 1, TOKENS) / rate / 1000
    figures = cell(floor), cell(run.step), cell(floor / run.step, ".0%"), cell(run.first_token, ",.1f")
    fused = list(run.stats.fused.values()).count("layer")
    return show(shape.name, *figures, f"{fused} of {model.config.num_hidden_layers}")


def _after_an_image(ops: Any) -> str:
    model = shapes.build_with_vision(shapes.QWEN3_VL)
    ids, image = _prompt_with_image(model)
    text = torch.randint_like(ids, model.config.vision_start_token_id)
    options = {"custom_generate": ops.hf.generate}
    sequences = calls.run(model, ids, NEW_TOKENS, **options, **image).sequences
    new_types = {"mm_token_type_ids": torch.nn.functional.pad(image["mm_token_type_ids"], (0, NEW_TOKENS - 1))}
    calls.check(model, sequences, NEW_TOKENS, top_k=1, **image | new_types)
    calls.check(model, calls.run(model, text, NEW_TOKENS, **options).sequences, NEW_TOKENS)

    after_image = []
    after_text = []
    for _ in range(ROUNDS):
        after_image.append(calls.run(model, ids, NEW_TOKENS, **options, **image))
        after_text.append(calls.run(model, text, NEW_TOKENS, **options))
    ops.hf.release(model)
    steps = calls.medians(after_image).step, calls.medians(after_text).step
    lines = [show("Shape, keys", "A step after an image", "A step after text", "Image / text")]
    lines.append(show(f"{shapes.QWEN3_VL.name}, {ids.shape[1]:,}", *map(cell, steps), cell(steps[0] / steps[1])))
    return markdown(lines)


def _prompt_with_image(model: Any) -> tuple[Tensor, dict[str, Any]]:
    """Token ids, and the other arguments that Qwen's processor would give."""
    config = model.config
    vision = config.vision_config
    before, after = torch.randint(config.vision_start_token_id, (2, TEXT_AROUND_IMAGE)).tolist()
    image = [config.vision_start_token_id, *[config.image_token_id] * IMAGE_SIDE**2, config.vision_end_token_id]
    ids = torch.tensor([before + image + after], device=model.device)
    side = IMAGE_SIDE * vision.spatial_merge_size
    patch = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    return ids, {
        "pixel_values": torch.randn(side**2, patch, device=model.device, dtype=model.dtype),
        "image_grid_thw": torch.tensor([[1, side, side]], device=model.device),
        "mm_token_type_ids": (ids == config.image_token_id).int(),
    }
