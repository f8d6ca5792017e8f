"""What compression costs SmolLM2-135M-Instruct in perplexity and in retrieval. It needs no GPU."""

import argparse
import collections
import math
import platform
import random
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import kernels
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from .llama import cache_keyword
from .report import markdown

ROOT = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 1024
CONTINUATION = 96
CHUNK = 128
SHARES = 0.125, 0.25, 0.5, 0.75  # of the context that is kept
PRESSES = "Random", "Knorm", "KeyDiff", "StreamingLLM", "SnapKV", "TOVA", "ExpectedAttention"
WHOLE = "No compression"
NEEDLE = "The secret code of the harbour is"
PERPLEXITY = "Perplexity"
NEEDLES_FOUND = "Needles found (%)"

Setting = tuple[str, float]  # a method of compression, and the share that it keeps
Curves = dict[Setting, float]


class Outcome(NamedTuple):
    """One entry for each scored token."""

    loss: Tensor
    is_top_choice: Tensor


def passages(tokenizer: Any, count: int, tokens: int) -> list[list[int]]:
    """The start of the longest topics in the Python language reference, which comes with Python."""
    texts = {" ".join(text.split()) for text in topics.values()}
    longest = sorted(texts, key=lambda text: (-len(text), text))[: 2 * count]
    by_opening = {text[:200]: text for text in longest}  # some topics begin with the same text
    distinct = list(by_opening.values())[:count]
    return [tokenizer(text[: 10 * tokens]).input_ids[:tokens] for text in distinct]


def outcomes(ops: Any, model: Any, context: list[int], later: list[int], scored: int) -> dict[Setting, Outcome]:
    """How well the model predicts the last `scored` tokens of `later`, once `context` has been compressed."""
    keyword = cache_keyword(model)
    context_ids = torch.tensor([context], device=model.device)
    later_ids = torch.tensor([later], device=model.device)
    positions = torch.arange(CONTEXT, CONTEXT + len(later), device=model.device)[None]

    def read_context(cache: Any) -> None:
        model(context_ids, logits_to_keep=1, **{keyword: cache})

    def judge(cache: Any) -> Outcome:
        logits = model(later_ids, position_ids=positions, logits_to_keep=scored + 1, **{keyword: cache}).logits[0, :-1]
        targets = later_ids[0, -scored:]
        loss = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        return Outcome(loss, logits.argmax(1) == targets)

    # A press changes nothing in the pass that it watches, so one pass serves them all.
    layers = []

    class Recorder(ops.ScorerPress):
        def compress(self, *arguments: Any) -> Any:
            layers.append(arguments)
            _, _, keys, values, *_ = arguments
            return keys, values

    results: dict[Setting, Outcome] = {}
    whole = DynamicCache()
    with Recorder()(model):
        read_context(whole)
        for name in PRESSES:
            for share in SHARES:
                press = getattr(ops, f"{name}Press")(1 - share)
                results[name, share] = judge(DynamicCache([press.compress(*arguments) for arguments in layers]))
    results[WHOLE, 1] = judge(whole)

    caches = {
        "CompressedCache": {},
        "CompressedCache, adaptive": {"adaptive": True},
        "CompressedCache, SnapKV": {"press": ops.SnapKVPress()},
    }
    for name, options in caches.items():
        for share in SHARES:
            cache = ops.hf.CompressedCache(model.config, int(share * CONTEXT), chunk_size=CHUNK, **options)
            read_context(cache)
            results[name, share] = judge(cache)
    return results


def measure(ops: Any, model: Any, tokenizer: Any, count: int) -> dict[str, Curves]:
    losses: dict[Setting, float] = collections.defaultdict(float)
    found: collections.Counter[Setting] = collections.Counter()
    codes = random.Random(0)
    for index, text in enumerate(passages(tokenizer, count, CONTEXT + CONTINUATION)):
        print(f"passage {index + 1} of {count}", file=sys.stderr, flush=True)
        for setting, outcome in outcomes(ops, model, text[:CONTEXT], text[CONTEXT:], CONTINUATION - 1).items():
            losses[setting] += float(outcome.loss.mean())

        # The needle is one sentence with a code, which each passage hides a little deeper.
        code = f" {codes.randrange(1000, 10000)}"
        depth = int((index + 0.5) / count * 0.9 * CONTEXT)
        needle = tokenizer(f"\n{NEEDLE}{code}.\n").input_ids
        question = tokenizer(f"\n{NEEDLE}").input_ids
        answer = tokenizer(code).input_ids
        context = (text[:depth] + needle + text[depth:])[:CONTEXT]
        for setting, outcome in outcomes(ops, model, context, question + answer, len(answer)).items():
            if outcome.is_top_choice.all():
                found[setting] += 1
    return {
        PERPLEXITY: {setting: math.exp(loss / count) for setting, loss in losses.items()},
        NEEDLES_FOUND: {setting: 100 * found[setting] / count for setting in losses},
    }


def methods(curves: Curves) -> list[str]:
    return list(dict.fromkeys(name for name, _ in curves if name != WHOLE))


def table(title: str, curves: Curves, digits: int) -> str:
    rows = [[title, *(f"{share:.1%} kept" for share in SHARES)]]
    for name in methods(curves):
        rows.append([name, *(f"{curves[name, share]:.{digits}f}" for share in SHARES)])
    return f"{markdown(rows)}\n{WHOLE}: {curves[WHOLE, 1]:.{digits}f}.\n"


def plot(axes: Any, title: str, curves: Curves, scale: str) -> None:
    uncompressed = curves[WHOLE, 1]
    for name in methods(curves):
        style = {"color": "grey", "linestyle": ":"} if name == "Random" else {}
        values = [curves[name, share] for share in SHARES]
        axes.plot([*SHARES, 1], [*values, uncompressed], marker=".", label=name, **style)
    axes.axhline(uncompressed, color="black", linestyle="--", linewidth=1, label=WHOLE)
    axes.set(title=title, xlabel="share of the context that is kept", yscale=scale)


def write(folder: Path, results: dict[str, Curves], method: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    plot(left, PERPLEXITY, results[PERPLEXITY], scale="log")
    plot(right, NEEDLES_FOUND, results[NEEDLES_FOUND], scale="linear")
    figure.legend(*right.get_legend_handles_labels(), loc="outside right", fontsize=8)
    figure.savefig(folder / "quality.png", dpi=110)

    parts = [
        f"# Quality under compression\n\n{method}\n\n![Curves](quality.png)\n",
        table(PERPLEXITY, results[PERPLEXITY], digits=2),
        table(NEEDLES_FOUND, results[NEEDLES_FOUND], digits=0),
    ]
    (folder / "quality.md").write_text("\n".join(parts), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passages", type=int, default=10, choices=range(1, 13), metavar="1..12")
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "benchmarks", help="where the results go")
    args = parser.parse_args()
    ops = kernels.get_local_kernel(ROOT / "build")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation=ops.hf.register())
    torch.manual_seed(0)
    with torch.no_grad():
        results = measure(ops, model.to(device), AutoTokenizer.from_pretrained(MODEL), args.passages)
    method = (
        f"`python -m benchmarks.quality` after `make build`: {MODEL} in fp32 on the {device.upper()}, on "
        f"{args.passages} passages of the Python {platform.python_version()} language reference. "
        "[Method](../compression.md#quality)."
    )
    args.out.mkdir(parents=True, exist_ok=True)
    write(args.out, results, method)


if __name__ == "__main__":
    main()
