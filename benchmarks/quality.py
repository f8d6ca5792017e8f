"""What compression costs SmolLM2-135M-Instruct in perplexity and in retrieval. It needs no GPU."""

import argparse
import collections
import math
import platform
import random
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import kernels
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from .llama import cache_keyword
from .report import markdown

ROOT = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, CONTINUATION, CHUNK = 1024, 96, 128
SHARES = 0.125, 0.25, 0.5, 0.75
PRESSES = "Random", "Knorm", "KeyDiff", "StreamingLLM", "SnapKV", "TOVA", "ExpectedAttention"
WHOLE = "No compression"
NEEDLE = "The secret code of the harbour is"

Outcomes = dict[tuple[str, float], tuple[Tensor, Tensor]]


def passages(tokenizer: Any, count: int, tokens: int) -> list[list[int]]:
    """The start of the longest topics in the Python language reference, which comes with Python."""
    texts = sorted({" ".join(text.split()) for text in topics.values()}, key=lambda text: (-len(text), text))
    texts = list({text[:200]: text for text in texts[: 2 * count]}.values())[:count]
    return [tokenizer(text[: 10 * tokens]).input_ids[:tokens] for text in texts]


def outcomes(ops: Any, model: Any, context: list[int], later: list[int], scored: int) -> Outcomes:
    """By method and share: the loss of the last `scored` tokens of `later`, and whether each was the top choice."""
    keyword, result = cache_keyword(model), {}
    ids, following = (torch.tensor([tokens], device=model.device) for tokens in (context, later))
    positions = torch.arange(CONTEXT, CONTEXT + len(later), device=model.device)[None]

    def judge(cache: Any) -> tuple[Tensor, Tensor]:
        logits = model(following, position_ids=positions, logits_to_keep=scored + 1, **{keyword: cache}).logits[0, :-1]
        targets = following[0, -scored:]
        return torch.nn.functional.cross_entropy(logits, targets, reduction="none"), logits.argmax(1) == targets

    # A press changes nothing in the pass that it watches, so one pass serves them all.
    layers = []

    class Recorder(ops.ScorerPress):
        def compress(self, *arguments: Any) -> Any:
            layers.append(arguments)
            return arguments[2:4]

    with Recorder()(model):
        model(ids, logits_to_keep=1, **{keyword: (whole := DynamicCache())})
        for name in PRESSES:
            for share in SHARES:
                press = getattr(ops, f"{name}Press")(1 - share)
                result[name, share] = judge(DynamicCache([press.compress(*arguments) for arguments in layers]))
    result[WHOLE, 1] = judge(whole)
    for name, options in {"": {}, ", adaptive": {"adaptive": True}, ", SnapKV": {"press": ops.SnapKVPress()}}.items():
        for share in SHARES:
            cache = ops.hf.CompressedCache(model.config, int(share * CONTEXT), chunk_size=CHUNK, **options)
            model(ids, logits_to_keep=1, **{keyword: cache})
            result[f"CompressedCache{name}", share] = judge(cache)
    return result


def measure(ops: Any, model: Any, tokenizer: Any, count: int) -> dict[str, dict[tuple[str, float], float]]:
    losses, found, pick = collections.defaultdict(list), collections.defaultdict(list), random.Random(0)
    for index, text in enumerate(passages(tokenizer, count, CONTEXT + CONTINUATION)):
        print(f"passage {index + 1} of {count}", file=sys.stderr, flush=True)
        for key, (loss, _) in outcomes(ops, model, text[:CONTEXT], text[CONTEXT:], CONTINUATION - 1).items():
            losses[key].append(float(loss.mean()))
        code, depth = f" {pick.randrange(1000, 10000)}", int((index + 0.5) / count * 0.9 * CONTEXT)
        needle, question, answer = (tokenizer(x).input_ids for x in (f"\n{NEEDLE}{code}.\n", f"\n{NEEDLE}", code))
        context = (text[:depth] + needle + text[depth:])[:CONTEXT]
        for key, (_, right) in outcomes(ops, model, context, question + answer, len(answer)).items():
            found[key].append(100 * bool(right.all()))
    return {
        "Perplexity": {key: math.exp(sum(values) / count) for key, values in losses.items()},
        "Needles found (%)": {key: sum(values) / count for key, values in found.items()},
    }


def write(folder: Path, results: dict[str, dict[tuple[str, float], float]], method: str) -> None:
    from matplotlib.figure import Figure

    figure, tables = Figure(figsize=(10, 4.2), layout="constrained"), []
    for axes, (title, values) in zip(figure.subplots(1, 2), results.items(), strict=True):
        digits, rows = 2 if title == "Perplexity" else 0, [[title, *(f"{share:.1%} kept" for share in SHARES)]]
        for name in dict.fromkeys(name for name, _ in values if name != WHOLE):
            style = {"color": "grey", "linestyle": ":"} if name == "Random" else {}
            axes.plot(
                [*SHARES, 1], [*(values[name, x] for x in SHARES), values[WHOLE, 1]], marker=".", label=name, **style
            )
            rows.append([name, *(f"{values[name, share]:.{digits}f}" for share in SHARES)])
        axes.axhline(values[WHOLE, 1], color="black", linestyle="--", linewidth=1, label=WHOLE)
        axes.set(title=title, xlabel="share of the context that is kept", yscale="log" if digits else "linear")
        tables.append(f"{markdown(rows)}\n{WHOLE}: {values[WHOLE, 1]:.{digits}f}.\n")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right", fontsize=8)
    figure.savefig(folder / "quality.png", dpi=110)
    page = f"# Quality under compression\n\n{method}\n\n![Curves](quality.png)\n\n" + "\n".join(tables)
    (folder / "quality.md").write_text(page, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passages", type=int, default=10, choices=range(1, 13), metavar="1..12")
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "benchmarks", help="where the results go")
    args, ops = parser.parse_args(), kernels.get_local_kernel(ROOT / "build")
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
