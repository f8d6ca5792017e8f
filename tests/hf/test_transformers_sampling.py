"""`hf.SamplingProcessor`, and our kept sets beside those of transformers' own processors."""

import pytest
import torch

import models
from models import transformers


def their_filters(ids, logits, temperature, top_k, top_p, min_p, repetition=1.0):
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(repetition),
        transformers.TemperatureLogitsWarper(temperature),
    ]
    steps += [transformers.TopKLogitsWarper(top_k or logits.shape[1]), transformers.TopPLogitsWarper(top_p)]
    return transformers.LogitsProcessorList([*steps, transformers.MinPLogitsWarper(min_p)])(ids, logits.float())


@pytest.fixture(scope="module")
def real_logits():
    name = models.real_model()
    text = "The old lighthouse keeper opened his log and wrote:"
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(ids).logits[0]
    return ids.expand(3, -1), logits[[0, 4, -1]]


@pytest.mark.model
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [(0.7, 50, 0.9, 0.0), (1.0, 0, 0.9, 0.0), (1.3, 2000, 1.0, 0.002)], ids=str)
def test_kept_sets_on_a_real_model(ops, device, real_logits, dtype, options):
    """Where top-p splits a tie, transformers keeps as many, but not the lowest ids."""
    ids, logits = real_logits[0], real_logits[1].to(dtype)
    repetition = 1.2 if dtype == torch.float32 else 1.0
    processor = ops.hf.SamplingProcessor(*options, repetition_penalty=repetition, draw=False)
    ours, theirs = processor(ids.to(device), logits.to(device)).cpu(), their_filters(ids, logits, *options, repetition)
    torch.testing.assert_close(ours.sort().values, theirs.sort().values)
    least = ours.nan_to_num(neginf=torch.inf).amin(1, keepdim=True)
    differs = ours.isfinite() != theirs.isfinite()
    assert (ours.maximum(theirs) == least)[differs].all() and (dtype == torch.bfloat16 or not differs.any())


def test_generate_emits_our_draws(ops):
    model, prompt = models.tiny("llama", "cpu"), torch.tensor([[5, 9, 2]] * 2)
    options = {"temperature": 2.0, "top_p": 0.9, "presence_penalty": 3.0}
    processor = ops.hf.SamplingProcessor(**options, prompt_length=3, seed=7)
    ids = model.generate(
        prompt, attention_mask=prompt > 0, max_new_tokens=8, do_sample=False, logits_processor=[processor]
    )
    assert not torch.equal(ids[0], ids[1])
    logits = model(ids).logits
    for offset in range(8):
        history = {"output_tokens": ids[:, 3 : 3 + offset], "seed": torch.tensor([7, 8]), "offset": offset}
        assert torch.equal(ops.sample(logits[:, 2 + offset], **options, **history), ids[:, 3 + offset])


def test_wrong_options(ops):
    with pytest.raises(ValueError, match="pass prompt_length"):
        ops.hf.SamplingProcessor(frequency_penalty=0.5)
    with pytest.raises(ValueError, match="seed needs draw=True"):
        ops.hf.SamplingProcessor(seed=1, draw=False)


def test_unbatched_ids_are_named(ops):
    with pytest.raises(ValueError, match="input_ids must have 2 dimensions"):
        ops.hf.SamplingProcessor()(torch.zeros(3, dtype=torch.int64), torch.zeros(1, 8))
