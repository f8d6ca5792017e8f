"""What the tests of `hf.generate` share."""

import importlib

import torch

import models

KINDS = ["plain", "lookup", "assistant"]


def prompts(device="cpu", lengths=(9, 3, 6), side="left"):
    """A padded batch, as arguments of `generate`. It has few distinct tokens, so that prompt lookup finds matches."""
    width = max(lengths)
    ids = torch.randint(1, 12, (len(lengths), width), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def run(ops, model, inputs, seed=0, **options):
    torch.manual_seed(seed)
    return model.generate(**inputs, custom_generate=ops.hf.generate, return_dict_in_generate=True, **options)


def speculation(kind, family="llama", device="cpu", **changes):
    """Arguments of `generate`. The assistant is the model with noise on its weights, so it is often right."""
    if kind != "assistant":
        return {"prompt_lookup_num_tokens": 3} if kind == "lookup" else {}
    assistant = models.tiny(family, "cpu", **changes)
    for weight in assistant.parameters():
        weight += 0.01 * torch.randn_like(weight)
    return {"assistant_model": assistant.to(device), "num_assistant_tokens": 3}


def module(ops, name):
    return importlib.import_module(f"{ops.__name__}.hf._generate.{name}")
