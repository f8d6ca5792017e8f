"""The sweep fails when the package is wrong: each test plants one fault, and runs the cell that should find it."""

import importlib

import cells
import page
import pytest
import test_images
import tiny
import torch

TYPES = tiny.model_types()
WRONG_VALUES = "Tensor-likes are not close"


@pytest.fixture
def plant(ops, monkeypatch):
    """Replaces a function of the package with `fault(original, *arguments)`."""

    def replace(module, path, fault):
        owner = importlib.import_module(f"{ops.__name__}.{module}")
        *classes, name = path.split(".")
        for each in classes:
            owner = getattr(owner, each)
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: fault(original, *args, **kwargs))

    return replace


def run_cell(ops, feature, name, kind="causal", variant=None):
    return cells.outcome(cells.Trial(ops, name, kind, variant).checks()[feature])


@pytest.mark.parametrize(
    "name, kind, change",
    [
        ("mistral", "causal", {"window": None}),
        ("gemma2", "causal", {"softcap": None}),
        ("gpt_oss", "causal", {"sinks": None}),
        ("llama", "causal", {"kv_starts": None, "kv_lens": None}),
        ("bert", "encoder", {"causal": True}),
        ("bart", "encoder-decoder", {"causal": False}),
    ],
    ids=["window", "soft cap", "sinks", "padding", "a causal encoder", "a decoder that sees ahead"],
)
def test_an_option_that_register_drops(ops, plant, name, kind, change):
    plant("hf._attention", "attention", lambda attention, *args, **kwargs: attention(*args, **kwargs | change))
    with pytest.raises(AssertionError, match=WRONG_VALUES):
        run_cell(ops, "register", name, kind)


@pytest.mark.parametrize("feature", ["generate", "chunks", "drafts", "paged", "offloaded", "compressed"])
def test_sinks_that_the_loop_drops(ops, plant, feature):
    def without_sinks(attend, current, module, q, k, v, scoring):
        return attend(current, module, q, k, v, scoring._replace(sinks=None))

    plant("_models.interface", "StorePass.attend_to_written", without_sinks)
    with pytest.raises(AssertionError):
        run_cell(ops, feature, "gpt_oss")


@pytest.mark.parametrize(
    "label, module, path, answer",
    [
        ("paligemma", "hf._generate.prompts", "_reads_zero_types", False),
        ("dory (last_loop)", "_models.probe", "keeps_keys_of_each_call", True),
    ],
    ids=["type ids that change the mask", "a cache that keeps one run of a repeated layer"],
)
def test_a_check_that_lets_a_model_through(ops, plant, label, module, path, answer):
    if label not in TYPES:
        pytest.skip(f"this transformers has no {label}")
    plant(module, path, lambda *_: answer)
    with pytest.raises(AssertionError):
        run_cell(ops, "generate", *TYPES[label])


def test_image_blocks_that_register_misses(ops, plant):
    plant("_models.patterns", "_may_have_blocks", lambda *_: False)
    with pytest.raises(AssertionError, match=WRONG_VALUES):
        test_images.test_a_padded_batch_with_images(ops, "gemma3")


def test_a_press_that_scores_with_other_queries(ops, plant):
    def with_first_query(weights, call, *rest):
        return weights(call._replace(queries=call.queries.flip(2)), *rest)

    plant("presses._queries", "recent_weights", with_first_query)
    with pytest.raises(AssertionError, match=WRONG_VALUES):
        run_cell(ops, "press", "llama")


def test_a_press_that_does_nothing(ops, plant):
    plant("presses._base", "compress_layer", lambda *_: None)
    with pytest.raises(AssertionError, match=WRONG_VALUES):
        run_cell(ops, "press", "llama")


def test_an_error_from_torch_is_no_refusal(ops, plant):
    plant("hf._attention", "attention", lambda *_, **__: torch.zeros(1, device="meta").tolist())
    with pytest.raises(NotImplementedError, match="meta tensor"):
        run_cell(ops, "register", "llama")


def test_a_refusal_needs_a_cause_that_the_page_explains():
    with pytest.raises(AssertionError, match="no cause"):
        page.row("llama", {"generate": cells.Refused("needs a DummyLayer")})
