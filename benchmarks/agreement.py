"""Compares our presses' scores with kvpress's, which needs an older transformers and so an environment of its own.

python -m benchmarks.agreement record scores.pt    # where kvpress is installed
python -m benchmarks.agreement compare scores.pt   # here, after `make build`
"""

import argparse
import importlib
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRESSES = "Knorm", "KeyDiff", "StreamingLLM", "SnapKV", "TOVA", "ExpectedAttention"
# The positions whose scores only force them to be kept. Each project has its own number for that.
PINNED = {
    "SnapKV": slice(-64, None),
    "TOVA": slice(-1, None),
    "ExpectedAttention": slice(4),
    "StreamingLLM": slice(None),
}


def scores(package: Any, ids: Tensor) -> dict[str, Tensor]:
    """`[layers, 1, Hkv, tokens]` for each press."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return {name: _watch(getattr(package, f"{name}Press")(0.5), model, ids) for name in PRESSES}


def _watch(press: Any, model: Any, ids: Tensor) -> Tensor:
    seen = []
    score = press.score

    def remember(*arguments: Any) -> Tensor:
        seen.append(score(*arguments))
        return seen[-1]

    press.score = remember
    with torch.no_grad(), press(model):
        model(ids)
    return torch.stack(seen).float()


def _best_half(scores: Tensor) -> Tensor:
    """1 at the positions that a press keeps, and 0 elsewhere."""
    ranking = scores.argsort(descending=True, stable=True)
    return torch.zeros_like(scores).scatter(-1, ranking[..., : scores.shape[-1] // 2], 1)


def table_row(name: str, ours: Tensor, theirs: Tensor) -> str:
    we_keep = _best_half(ours)
    they_keep = _best_half(theirs)
    in_common = float((we_keep * they_keep).sum() / we_keep.sum())
    if name in PINNED:
        ours[..., PINNED[name]] = 0
        theirs[..., PINNED[name]] = 0
    difference = "not comparable"
    if theirs.any():
        by_head = (ours - theirs).abs().amax(-1) / theirs.abs().amax(-1).clamp_min(1e-30)
        difference = f"{by_head.max():.0e}"
    return f"| {name} | {difference} | {in_common:.2%} |"


def record(file: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(topics["import"], return_tensors="pt").input_ids[:, :512]
    torch.save((ids, scores(importlib.import_module("kvpress"), ids)), file)


def compare(file: Path) -> None:
    import kernels  # kvpress's environment need not have it

    ids, theirs = torch.load(file)
    ours = scores(kernels.get_local_kernel(Path(__file__).resolve().parent.parent / "build"), ids)
    print("| Press | Largest difference, over the head's largest score | Kept positions in common |\n|---|--:|--:|")
    for name in PRESSES:
        print(table_row(name, ours[name], theirs[name]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=["record", "compare"])
    parser.add_argument("file", type=Path)
    args = parser.parse_args()
    if args.step == "record":
        record(args.file)
    else:
        compare(args.file)


if __name__ == "__main__":
    main()
