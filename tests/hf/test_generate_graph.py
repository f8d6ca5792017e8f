"""The steps of `hf.generate` as CUDA graphs: on a GPU, and on a stand-in that has a graph's limits."""

import gc
import threading
from unittest import mock

import pytest
import torch

import models
from generation import KINDS, alone, engine, prompts, run, speculation, text
from syncs import counting_syncs

EVERYTHING = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2, "eos_token_id": 5, "min_new_tokens": 9}
DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["greedy", "sampled"])
@pytest.mark.parametrize("kind", KINDS)
def test_replays_give_the_eager_tokens(ops, place, kind, options):
    model, passes = models.tiny("llama", place), []
    options = options | speculation(kind, device=place) | {"max_new_tokens": 20}
    eager = run(ops, model, prompts(place), disable_compile=True, **options)
    with model.register_forward_hook(lambda *_: passes.append(1)):
        out = run(ops, model, prompts(place), **options)
    assert torch.equal(out.sequences, eager.sequences) and out.stats._replace(replays=0) == eager.stats
    # Python ran the model for the prompt, and for the first run and the capture of each shape.
    assert len(passes) <= 1 + 2 * (out.stats.steps - out.stats.replays) and out.stats.replays >= 3


def test_graphs_last_from_call_to_call_whatever_the_sampling(ops, place):
    model = models.tiny("llama", place)
    first = run(ops, model, prompts(place), max_new_tokens=8)
    assert first.stats.replays == first.stats.steps - 1
    for options in {}, EVERYTHING | {"min_new_tokens": 8}, {"no_repeat_ngram_size": 2}:
        out = run(ops, model, prompts(place), max_new_tokens=8, **options)
        eager = run(ops, model, prompts(place), max_new_tokens=8, disable_compile=True, **options)
        assert torch.equal(out.sequences, eager.sequences) and out.stats.replays == out.stats.steps == 7
    ops.hf.release(model)
    assert run(ops, model, prompts(place), max_new_tokens=8).stats.replays == 6


def replace_weight(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))


def replace_storage(model):
    model.lm_head.weight.data = model.lm_head.weight.data.flip(0)


def replace_module(model):
    model.model.layers[1].mlp = torch.nn.Tanh()


def set_attribute(model):
    model.model.layers[0].self_attn.scaling = 0.01


def edit_config(model):
    model.config.num_hidden_layers = 1


def add_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, out: -out)


def edit_in_place(model):
    model.model.layers[0].self_attn.v_proj.weight.data.neg_()


CHANGES = replace_weight, replace_storage, replace_module, set_attribute, edit_config, add_hook, edit_in_place


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_meets_no_stale_graph_and_no_stale_page(ops, place, change):
    model = models.tiny("llama", place)
    options = {"max_new_tokens": 6, models.CACHE: ops.hf.PagedCache(model.config)}
    for _ in range(3):
        before = run(ops, model, prompts(place), **options).sequences
    change(model)
    after = run(ops, model, prompts(place), **options)
    assert torch.equal(after.sequences, model.generate(**prompts(place), max_new_tokens=6))
    assert not torch.equal(after.sequences, before) and after.stats.replays


def test_a_grown_cache_gets_a_new_graph(ops, place, small_pages, monkeypatch):
    monkeypatch.setattr(engine(ops, "stores.paged"), "FIRST_ROOM", 5)
    model, inputs = models.tiny("gemma2", place), prompts(place, (12, 3))
    out = run(ops, model, inputs, max_new_tokens=18)
    assert torch.equal(out.sequences, model.generate(**inputs, max_new_tokens=18))
    assert (out.stats.steps, out.stats.replays) == (17, 16)


def test_rows_leave_a_padded_batch(ops, place):
    model = models.tiny("gemma2", place)
    rows = [text(3 + row, seed=row) for row in range(7)]
    limits = [3 + 2 * row for row in range(7)]
    expected = [alone(model, row, limit) for row, limit in zip(rows, limits, strict=True)]
    for _ in range(2):  # the second call captures its prefill too
        done = ops.hf.generate_many(model, rows, max_new_tokens=limits, progress=False)
        assert [each.tokens for each in done] == expected


def test_a_criterion_stops_a_row_between_replays(ops, place):
    model, inputs = models.tiny("llama", place), prompts(place)
    criteria = [lambda ids, scores: torch.tensor([ids.shape[1] > 13, False, False], device=place)]
    options = {"max_new_tokens": 10, "eos_token_id": 63, "stopping_criteria": criteria}
    with torch.inference_mode():
        out = run(ops, model, inputs, **options)
    assert torch.equal(out.sequences, model.generate(**inputs, **options)) and out.stats.replays


def test_a_model_that_syncs_runs_eagerly(ops, place):
    model, inputs = models.tiny("gpt_oss", place), prompts(place)
    out = run(ops, model, inputs, max_new_tokens=9, fuse=False)
    assert torch.equal(out.sequences, model.generate(**inputs, max_new_tokens=9)) and out.stats.replays == 0
    assert torch.randn(2, device=place).isfinite().all()


def test_dynamic_rotary_embedding_has_a_graph_within_its_context(ops, place):
    model, inputs = models.tiny("llama", place, max_position_embeddings=14, **DYNAMIC_ROPE), prompts(place)
    out = run(ops, model, inputs, max_new_tokens=12)
    assert torch.equal(out.sequences, model.generate(**inputs, max_new_tokens=12)) and out.stats.replays == 4


@pytest.mark.gpu
def test_a_capture_that_another_thread_breaks_is_undone(ops):
    model, inputs, captures = models.tiny("llama", "cuda"), prompts("cuda"), []

    def disturb():
        captures.append(torch.randn(2, device="cuda"))
        if len(captures) == 1:
            with pytest.raises(RuntimeError):  # CUDA allows no thread to wait for the whole device during a capture
                torch.cuda.synchronize()

    def in_another_thread(*_):
        if torch.cuda.is_current_stream_capturing():
            thread = threading.Thread(target=disturb)
            thread.start()
            thread.join()

    expected = model.generate(**inputs, max_new_tokens=8)
    with model.model.norm.register_forward_hook(in_another_thread):
        out = run(ops, model, inputs, max_new_tokens=8)
    assert torch.equal(out.sequences, expected) and out.stats.replays == out.stats.steps - 2
    assert len(captures) == 2 and not torch.equal(*captures) and torch.randn(2, device="cuda").isfinite().all()


@pytest.mark.gpu
def test_memory_goes_with_the_model(ops):
    def leftover():
        model = models.tiny("llama", "cuda")
        run(ops, model, prompts("cuda"), max_new_tokens=4)
        del model
        gc.collect()
        return torch.cuda.memory_allocated()

    assert leftover() == leftover()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{}, EVERYTHING, {"prompt_lookup_num_tokens": 3}], ids=["plain", "sampled", "lookup"]
)
def test_a_step_waits_for_nothing_but_its_tokens(ops, options):
    """It waits for those with an event, which torch does not count as a sync."""
    model, syncs = models.tiny("llama", "cuda"), []
    with counting_syncs() as count:
        streamer = mock.Mock(put=lambda _: syncs.append(count()))
        out = run(ops, model, prompts("cuda"), max_new_tokens=24, streamer=streamer, **options)
    assert out.stats.replays and syncs[-1] == syncs[1] > 0


@pytest.mark.gpu
def test_long_prompts_in_bf16(ops):
    """On Hopper, these chunks run the Gluon kernel."""
    model = models.tiny("llama", "cuda", head_dim=128, initializer_range=0.1).bfloat16()
    inputs = prompts("cuda", (1500, 300, 700))
    out = run(ops, model, inputs, max_new_tokens=12, prefill_chunk_size=1024)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 12), value=1)
    logits = model.float()(out.sequences, mask, (mask.cumsum(1) - 1).clamp_min(0)).logits[:, -13:-1]
    # Each token is fp32's first choice, or so close that bf16 may prefer it.
    assert (logits.amax(2) - logits.gather(2, out.sequences[:, -12:, None])[..., 0] < 0.1).all()
    assert out.stats.replays == 10
