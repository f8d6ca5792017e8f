"""Images and video in `hf.generate` and `hf.generate_many`, beside transformers' own loop."""

import functools
from unittest import mock

import cells
import page
import pictures
import pytest
import tiny
import torch

import models
from engine_fixtures import passes, place, poisoned_pages, small_pages  # noqa: F401
from generation import alone, run
from models import CACHE

pytestmark = pytest.mark.filterwarnings("error:hf.generate runs transformers")
TYPES = tiny.model_types()
FAMILIES = ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "gemma4 (no shared keys)", "smolvlm", "paligemma"]
TOKENS = {"max_new_tokens": 6, "eos_token_id": None}


def model_and_prompt(label, device="cpu"):
    model = tiny.build(*TYPES[label])
    inputs = pictures.readable_prompt(model, cells.IDS, cells.PADDED)
    if inputs is None and page.version() != page.INSTALLED:
        pytest.skip(f"transformers {page.INSTALLED} itself cannot give an image to the tiny {label}")
    return model.to(device), {name: value.to(device) for name, value in inputs.items()}


def first_row(inputs):
    """Each of the two images has half of every tensor."""
    return {name: value[: len(value) // 2] for name, value in inputs.items()}


def with_text(inputs, tokens):
    """The prompt of one row goes on."""
    more = {"input_ids": torch.tensor([tokens]), "attention_mask": torch.ones(1, len(tokens), dtype=torch.int64)}
    more |= {name: torch.zeros_like(more["input_ids"]) for name in pictures.TYPE_IDS if name in inputs}
    return inputs | {name: torch.cat([inputs[name], value], 1) for name, value in more.items()}


def assert_as_in_transformers(ops, model, inputs, **options):
    out = model.generate(**inputs, **cells.GREEDY, custom_generate=ops.hf.generate, **options)
    cells.assert_same_text(out, model.generate(**inputs, **cells.GREEDY))
    return out


@pytest.mark.parametrize("label", FAMILIES)
def test_chunks_graphs_and_drafts(ops, place, small_pages, label):  # noqa: F811
    model, inputs = model_and_prompt(label, place)
    expected = model.generate(**inputs, **TOKENS)
    for options in {"prefill_chunk_size": 3}, {"prompt_lookup_num_tokens": 2}, {}:
        out = run(ops, model, inputs, **TOKENS, **options)
        assert torch.equal(out.sequences, expected)
    assert out.stats.replays == out.stats.steps, "the engine and its graphs must outlive a call"


@pytest.mark.parametrize("kind", ["OffloadedCache", "CompressedCache"])
@pytest.mark.parametrize("label", FAMILIES)
def test_caches_that_save_memory(ops, label, kind):
    model, inputs = model_and_prompt(label)
    cache = {CACHE: getattr(ops.hf, kind)(model.config, 64)}
    text = {"input_ids": cells.IDS, "attention_mask": torch.ones_like(cells.IDS)}
    for each in inputs, pictures.with_other_images(inputs), first_row(inputs), text:
        assert_as_in_transformers(ops, model, each, prefill_chunk_size=3, **cache)


@pytest.mark.parametrize("label", ["qwen3_vl", "gemma3"])
def test_the_vision_tower_runs_once(ops, label):
    model, inputs = model_and_prompt(label)
    tower = model.get_encoder("image")
    calls = []
    with tower.register_forward_hook(lambda *_: calls.append(1)):
        run(ops, model, inputs, **TOKENS, prefill_chunk_size=3)
    assert len(calls) == 1


def test_no_chunk_cuts_a_block(ops, passes):  # noqa: F811
    model, inputs = model_and_prompt("gemma3")
    assert_as_in_transformers(ops, model, first_row(inputs), prefill_chunk_size=3)
    assert passes[:6] == [[3], [3], [1], [4], [3], [2]]  # 7 tokens of text, 4 of the image, and 5 of text


@pytest.mark.parametrize("label", ["qwen3_vl", "qwen3_5", "gemma3", "smolvlm"])
def test_pages_are_shared_only_for_the_same_image(ops, small_pages, passes, label):  # noqa: F811
    model, inputs = model_and_prompt(label)
    model.generation_config.suppress_tokens = [model.config.image_token_id]
    inputs = first_row(inputs)
    check = functools.partial(assert_as_in_transformers, ops, model, **{CACHE: ops.hf.PagedCache(model.config)})
    answer = check(inputs).sequences[0, -cells.NEW_TOKENS :].tolist()
    passes.clear()
    check(with_text(inputs, [*answer, 11, 12]))
    assert passes[0] == [3], "the image and the answer are in the cache"
    passes.clear()
    check(pictures.with_other_images(inputs))
    assert passes[0][0] >= inputs["input_ids"].shape[1] - pictures.COLUMN


def test_a_prefix_that_sees_both_ways_is_shared_whole_or_not_at_all(ops, small_pages):  # noqa: F811
    model, inputs = model_and_prompt("paligemma")
    inputs = first_row(inputs)
    cache = {CACHE: ops.hf.PagedCache(model.config)}
    for each in inputs, inputs, with_text(inputs, [11, 12]):
        assert_as_in_transformers(ops, model, each, **cache)


@pytest.mark.parametrize("label", ["qwen3_vl", "gemma3", "llava"])
@pytest.mark.parametrize("bytes_on_device", [0, 2**30])
def test_many_prompts_with_and_without_images(ops, small_pages, monkeypatch, label, bytes_on_device):  # noqa: F811
    monkeypatch.setitem(ops.hf.generate_many.__globals__, "MEDIA_ON_DEVICE_BYTES", bytes_on_device)
    model, inputs = model_and_prompt(label)
    first = first_row(inputs)
    with_images = [first, pictures.with_other_images(first), with_text(first, [11, 12])]
    text = cells.IDS[0].tolist()
    model(**first)  # transformers adds hooks to a tower as it first runs, and a copy must get its own
    completions = ops.hf.generate_many(model, [*with_images, text], max_new_tokens=6, eos_token_id=[], progress=False)
    expected = [model.generate(**each, **TOKENS)[0, -6:].tolist() for each in with_images]
    assert [each.tokens for each in completions] == [*expected, alone(model, text, 6, eos_token_id=None)]
    with pytest.raises(TypeError, match=r"prompts\[0\] must have input_ids of shape \[1, tokens\]"):
        ops.hf.generate_many(model, [inputs], max_new_tokens=1)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_a_video_after_an_image(ops, small_pages, name):  # noqa: F811
    model = tiny.build(name, "image-text", {"video_token_id": 94, "vision_start_token_id": 93})
    inputs = first_row(pictures.readable_prompt(model, cells.IDS, cells.PADDED))
    frames = [94] * 8 if name == "qwen2_5_vl" else [*[94] * 4, 12, *[94] * 4]  # Qwen3 puts a time between them
    inputs = with_text(inputs, [*frames, 13, 14])
    inputs["mm_token_type_ids"][inputs["input_ids"] == 94] = 2
    inputs["pixel_values_videos"] = torch.randn(32, inputs["pixel_values"].shape[1])
    inputs["video_grid_thw"] = torch.tensor([[2, 4, 4]])
    assert_as_in_transformers(ops, model, inputs, prefill_chunk_size=5)


def test_an_image_token_outside_the_vocabulary(ops):
    model = tiny.build("gemma3", "image-text", {"image_token_index": tiny.VOCABULARY})
    inputs = pictures.readable_prompt(model, cells.IDS, cells.PADDED)
    inputs["input_ids"][:, -2:] = inputs["input_ids"][:, 5:7]  # so prompt lookup drafts what followed: the image
    out = run(ops, model, inputs, **TOKENS, prompt_lookup_num_tokens=3, max_matching_ngram_size=1)
    assert torch.equal(out.sequences, model.generate(**inputs, **TOKENS))


def test_several_answers_to_one_image(ops, passes):  # noqa: F811
    model, inputs = model_and_prompt("llava")
    inputs = first_row(inputs)
    out = run(ops, model, inputs, **TOKENS, do_sample=True, top_k=1, num_return_sequences=3)
    assert torch.equal(out.sequences, model.generate(**inputs, **TOKENS).expand(3, -1))
    assert passes[:2] == [[inputs["input_ids"].shape[1]], [1, 1]]


def test_images_that_see_each_other_across_text_are_handed_over(ops):
    model, inputs = model_and_prompt("paligemma")
    inputs["token_type_ids"][:, -3] = 1
    with pytest.warns(UserWarning, match="blocks of tokens that are not in one piece"):
        assert_as_in_transformers(ops, model, inputs)


def test_blocks_in_a_4_bit_cache(ops):
    """The prompt is within one page, which that format keeps exact."""
    model, inputs = model_and_prompt("gemma3")
    cache = ops.hf.PagedCache(model.config, kv_format="int4")
    assert_as_in_transformers(ops, model, inputs, prefill_chunk_size=5, **{CACHE: cache})


@pytest.mark.model
@pytest.mark.sweep
def test_a_real_model_sees_each_image(ops):
    image = pytest.importorskip("PIL.Image")
    name = models.real_model(models.REAL_IMAGE_MODEL)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    processor = models.transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False, padding_side="left")
    model = models.transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).to(device)
    content = [{"type": "image"}, {"type": "text", "text": "What colour is this?"}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    cache = {CACHE: ops.hf.PagedCache(model.config)}
    for colour in "red", "blue":
        inputs = processor(text=prompt, images=[image.new("RGB", (64, 64), colour)], return_tensors="pt").to(device)
        out = assert_as_in_transformers(ops, model, inputs, prefill_chunk_size=32, **cache)
        assert colour in processor.decode(out.sequences[0, -cells.NEW_TOKENS :]).lower()


@pytest.mark.parametrize("label", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "smolvlm"])
def test_whole_layers_are_fused_in_every_pass(ops, monkeypatch, passes, label):  # noqa: F811
    model, inputs = model_and_prompt(label)
    assert_as_in_transformers(ops, model, inputs)
    gated_linear = mock.Mock(wraps=ops.fused.gated_linear)
    monkeypatch.setattr(ops.fused, "gated_linear", gated_linear)
    passes.clear()
    assert_as_in_transformers(ops, model, inputs)
    assert gated_linear.call_count == len(passes) * model.config.text_config.num_hidden_layers
    assert all(call.kwargs["norm"] is not None for call in gated_linear.call_args_list)


def test_blocks_on_the_kernels_over_poisoned_pages(ops, device, small_pages, poisoned_pages):  # noqa: F811
    model, inputs = model_and_prompt("gemma4 (no shared keys)", device)
    assert_as_in_transformers(ops, model, first_row(inputs), prefill_chunk_size=7, fuse=False)
