"""PEFT's adapters and tuned prompts give PEFT's own tokens."""

import pytest
import torch

import models
from generation import alone, prompts, run, text
from models import CACHE

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error:hf.generate runs")


def with_adapters(device):
    def config(**more):
        return peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **more)

    model = peft.get_peft_model(models.tiny("llama", device), config(target_modules=["q_proj", "v_proj"]))
    model.add_adapter("other", config(target_modules=["k_proj", "down_proj"], lora_alpha=32))
    return model.eval()


@pytest.mark.parametrize("config_class", [peft.PromptTuningConfig, peft.PromptEncoderConfig])
def test_a_tuned_prompt(ops, config_class):
    base = models.tiny("llama", "cpu")
    plain = base.generate(**prompts(), max_new_tokens=8)
    model = peft.get_peft_model(base, config_class(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()
    expected = model.generate(**prompts(), max_new_tokens=8)
    assert torch.equal(run(ops, model, prompts(), max_new_tokens=8, prefill_chunk_size=5).sequences, expected)
    assert not torch.equal(expected, plain)
    (done,) = ops.hf.generate_many(model, [prompts()["input_ids"][0]], max_new_tokens=8, progress=False)
    assert done.tokens == expected[0, 9:].tolist()


def test_a_tuned_prefix_is_handed_to_transformers(ops):
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model = peft.get_peft_model(models.tiny("llama", "cpu"), config).eval()
    with pytest.warns(UserWarning, match="prefix tuning"):
        out = run(ops, model, prompts(), max_new_tokens=8)
    assert torch.equal(out.sequences, model.generate(**prompts(), max_new_tokens=8))


def test_an_adapter_for_each_row(ops, place):
    model = with_adapters(place)
    inputs = {"input_ids": torch.tensor([text(9)] * 3, device=place)}
    options = {"max_new_tokens": 8, "adapter_names": ["other", "__base__", "default"]}
    expected = model.generate(**inputs, **options)
    out = run(ops, model, inputs, **options)
    assert torch.equal(out.sequences, expected) and len(expected.unique(dim=0)) == 3 and out.stats.replays
    done = ops.hf.generate_many(model, inputs["input_ids"], **options, progress=False)
    assert [each.tokens for each in done] == expected[:, 9:].tolist()


def test_switching_adapters_meets_no_stale_graph_or_page(ops, place):
    model = with_adapters(place)
    cache = ops.hf.PagedCache(model.config)
    inputs = {"input_ids": torch.tensor([text(9)], device=place)}
    results = []

    def check():
        tokens = run(ops, model, inputs, max_new_tokens=8, **{CACHE: cache}).sequences[0, 9:].tolist()
        assert tokens == alone(model, text(9), 8)
        results.append(tokens)

    check()
    model.set_adapter("other")
    check()
    with model.disable_adapter():
        check()
    model.merge_adapter()
    check()
    assert results[0] != results[1] != results[2] != results[3]
