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


def engine(ops, name):
    return importlib.import_module(f"{ops.__name__}._engine.{name}")


def alone(model, tokens, count, **options):
    """The greedy tokens that transformers' own loop gives one prompt."""
    ids = torch.tensor([tokens], device=model.device)
    out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
    return out[0, len(tokens) :].tolist()


def text(length, seed=0):
    return torch.randint(1, models.VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def batch_of(rows, device="cpu"):
    """Pads lists of tokens on the left."""
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}
