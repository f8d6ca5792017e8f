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
    seen, score = [], press.score

    def remember(*arguments: Any) -> Tensor:
        seen.append(score(*arguments))
        return seen[-1]

    press.score = remember
    with torch.no_grad(), press(model):
        model(ids)
    return torch.stack(seen).float()


def compare(name: str, ours: Tensor, theirs: Tensor) -> str:
    half = ours.shape[-1] // 2
    kept = [
        torch.zeros_like(x).scatter(-1, x.argsort(descending=True, stable=True)[..., :half], 1) for x in (ours, theirs)
    ]
    shared = float((kept[0] * kept[1]).sum() / kept[0].sum())
    for x in ours, theirs:
        x[..., PINNED.get(name, slice(0))] = 0
    error = ((ours - theirs).abs().amax(-1) / theirs.abs().amax(-1).clamp_min(1e-30)).max()
    return f"| {name} | {f'{error:.0e}' if theirs.any() else 'not comparable'} | {shared:.2%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=["record", "compare"])
    parser.add_argument("file", type=Path)
    args = parser.parse_args()
    if args.step == "record":
        ids = AutoTokenizer.from_pretrained(MODEL)(topics["import"], return_tensors="pt").input_ids[:, :512]
        torch.save((ids, scores(importlib.import_module("kvpress"), ids)), args.file)
        return
    import kernels

    ids, theirs = torch.load(args.file)
    ours = scores(kernels.get_local_kernel(Path(__file__).resolve().parent.parent / "build"), ids)
    print("| Press | Largest difference, over the head's largest score | Kept positions in common |\n|---|--:|--:|")
    print(*(compare(name, ours[name], theirs[name]) for name in PRESSES), sep="\n")


if __name__ == "__main__":
    main()
