"""Under `hf.register()`, image-text models read images as they do with eager attention."""

import importlib
from unittest import mock

import cells
import pictures
import pytest
import tiny
import torch

from models import CACHE

FAMILIES = ["llava", "gemma3", "paligemma", "idefics3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"]


def logits(model, inputs):
    """At the prompt's real tokens, and at the new ones."""
    in_prompt = model(**inputs).logits[inputs["attention_mask"].bool()]
    return torch.cat([in_prompt, *model.generate(**inputs, **cells.GREEDY).logits])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_padded_batch_with_images(ops, name):
    eager = tiny.build(name, "image-text")
    inputs = pictures.readable_prompt(eager, cells.IDS, cells.PADDED)
    expected = logits(eager, inputs)
    other_images = pictures.with_other_images(inputs)
    assert not torch.allclose(logits(eager, other_images), expected, atol=0.1 * float(expected.std()))

    model = tiny.build(name, "image-text", attention=ops.hf.register())
    with cells.watching_attention(ops.hf.register()) as attend:
        cells.assert_close(logits(model, inputs), expected)
    callers = {type(call.args[0].config) for call in attend.call_args_list}
    assert callers == {type(model.config.vision_config), type(model.config.text_config)}


@pytest.mark.parametrize("padding", ["none", "left", "right", "middle"])
@pytest.mark.parametrize("label", ["gemma3", "gemma4 (no shared keys)", "paligemma", "llama4"])
def test_blocks_and_chunks_draw_no_mask(ops, label, padding):
    kind = tiny.model_types()[label]
    eager = tiny.build(*kind)
    hidden = {"none": slice(0), "left": slice(5), "right": slice(-3, None), "middle": slice(2, 4)}[padding]
    mask = cells.UNPADDED.clone()
    mask[1, hidden] = 0
    inputs = pictures.readable_prompt(eager, cells.IDS, mask)
    real = inputs["attention_mask"].bool()

    model = tiny.build(*kind, attention=ops.hf.register())
    core = importlib.import_module(f"{ops.__name__}._attention")
    with mock.patch.object(core, "attend", wraps=core.attend) as attend:
        cells.assert_close(model(**inputs).logits[real], eager(**inputs).logits[real])
    seen = [call.args[0].visibility for call in attend.call_args_list if call.args[0].queries.tokens == real.shape[1]]
    assert any(each.key_ranges is not None for each in seen)
    assert all(each.mask is None or each.mask.shape[2] == 1 for each in seen)


def test_blocks_over_an_offloaded_cache(ops):
    eager, model = (tiny.build("gemma3", "image-text", attention=name) for name in ("eager", ops.hf.register()))
    inputs = pictures.readable_prompt(eager, cells.IDS, cells.PADDED) | cells.GREEDY
    out = model.generate(**inputs, **{CACHE: ops.hf.OffloadedCache(model.config)})
    cells.assert_same_text(out, eager.generate(**inputs))


def test_an_image_encoder_with_its_own_attention_keeps_it(ops):
    with pytest.warns(UserWarning, match="SamVisionModel computes attention itself"):
        model = tiny.build("deepseek_vl_hybrid", "image-text", attention=ops.hf.register())
    assert model.config.high_res_vision_config._attn_implementation == "sdpa"
    assert model.config.text_config._attn_implementation == ops.hf.register()


def test_forward_calls_without_a_mask_go_on_in_a_block_on_three_axes(ops):
    model = tiny.build("qwen3_vl", "image-text")
    inputs = pictures.readable_prompt(model, cells.IDS, cells.UNPADDED)
    with ops.KeyDiffPress(0.5)(model):
        expected = model.generate(**inputs, **cells.GREEDY)
        cache = model(**inputs)[CACHE]
        logits = model(expected.sequences[:, -cells.NEW_TOKENS : -1], **{CACHE: cache}).logits
    cells.assert_close(logits, torch.stack(expected.logits[1:], 1))
