"""What each press costs SmolLM2-135M-Instruct in perplexity and in retrieval. It uses a GPU if there is one."""

import argparse
import math
import platform
import random
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import kernels
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from . import quality_trials
from .quality_trials import WHOLE, Outcome
from .report import markdown

ROOT = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTINUATION = 32
NEEDLE = "The secret code of the harbour is"
Z = statistics.NormalDist().inv_cdf(0.975)

UNKNOWN = "Needles found, question unknown (%)"
KNOWN = "Needles found, question known (%)"
PERPLEXITY = "Rise in perplexity (%)"

Trials = list[dict[str, Outcome]]


class Estimate(NamedTuple):
    """With its 95% interval."""

    value: float
    low: float
    high: float


def texts(tokenizer: Any, count: int, tokens: int) -> list[list[int]]:
    """Evenly spread passages of the longest topics in the Python language reference, which comes with Python."""
    longest = sorted({" ".join(text.split()) for text in topics.values()}, key=lambda text: (-len(text), text))[:12]
    stream = tokenizer(" ".join(longest), add_special_tokens=False, verbose=False).input_ids
    step = len(stream) // count
    if step < tokens:
        sys.exit(f"the reference has only {len(stream) // tokens} passages of {tokens} tokens, and {count} are needed")
    return [stream[first : first + tokens] for first in range(0, count * step, step)]


def measure(ops: Any, model: Any, tokenizer: Any, args: argparse.Namespace) -> dict[str, Trials]:
    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    presses = quality_trials.presses(ops, model, tokenizer, args.tokens, args.share)
    opening = []  # KVzip takes a prompt to start so
    if tokenizer.chat_template:
        chat = tokenizer.apply_chat_template([{"role": "user", "content": NEEDLE}], tokenize=False)
        opening = encode(chat.partition(NEEDLE)[0])
    length = args.tokens - len(opening)
    results: dict[str, Trials] = {UNKNOWN: [], KNOWN: [], PERPLEXITY: []}

    codes = random.Random(0)
    for number, text in enumerate(texts(tokenizer, args.needles, length)):
        print(f"needle {number + 1} of {args.needles}", file=sys.stderr, flush=True)
        code = str(codes.randrange(1000, 10000))
        needle = encode(f"\n{NEEDLE} {code}.\n")
        depth = int((number + 0.5) / args.needles * (length - len(needle)))
        context = opening + (text[:depth] + needle + text[depth:])[:length]
        whole = context + encode(f"\n{NEEDLE} {code}")
        scored = len(encode(code))
        # The question's last token is left out of the prompt, so that every digit comes from the compressed cache.
        cuts = [len(context), len(whole) - scored - 1]
        unknown, known = quality_trials.trials(ops, model, presses, whole, cuts, scored)
        results[UNKNOWN].append(unknown)
        results[KNOWN].append(known)

    for number, text in enumerate(texts(tokenizer, args.passages, length + 1 + CONTINUATION)):
        print(f"passage {number + 1} of {args.passages}", file=sys.stderr, flush=True)
        results[PERPLEXITY] += quality_trials.trials(ops, model, presses, opening + text, [args.tokens], CONTINUATION)
    return results


def found(trials: Trials, name: str) -> Estimate:
    """The interval is Wilson's."""
    count = len(trials)
    rate = statistics.mean(trial[name].is_exact for trial in trials)
    centre = rate + Z**2 / (2 * count)
    spread = Z * math.sqrt(rate * (1 - rate) / count + Z**2 / (4 * count**2))
    scale = 100 / (1 + Z**2 / count)
    return Estimate(100 * rate, max(scale * (centre - spread), 0), min(scale * (centre + spread), 100))


def rise(trials: Trials, name: str) -> Estimate:
    """Each passage is compared with itself uncompressed."""
    differences = [trial[name].loss - trial[WHOLE].loss for trial in trials]
    mean = statistics.mean(differences)
    spread = Z * statistics.stdev(differences) / math.sqrt(len(differences))
    return Estimate(*(100 * math.expm1(each) for each in (mean, mean - spread, mean + spread)))


def advice(case: str, column: dict[str, Estimate], higher_is_better: bool) -> str:
    sign = -1 if higher_is_better else 1
    best, *others = sorted((name for name in column if name != WHOLE), key=lambda name: sign * column[name].value)
    close = [name for name in others if column[name].low <= column[best].high and column[best].low <= column[name].high]
    rest = "No other's interval overlaps its own."
    if close:
        more = f", and {len(close) - 4} more" if len(close) > 4 else ""
        rest = f"Its interval overlaps those of {', '.join(close[:4])}{more}."
    return f"- **{case}:** {best}. {rest}\n"


def plot(columns: dict[str, dict[str, Estimate]], names: list[str], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 6), layout="constrained")
    for axes, (title, column) in zip(figure.subplots(1, len(columns), sharey=True), columns.items(), strict=True):
        own = [column[name] for name in reversed(names)]
        errors = [[max(each.value - each.low, 0) for each in own], [max(each.high - each.value, 0) for each in own]]
        axes.errorbar([each.value for each in own], names[::-1], xerr=errors, fmt="o", capsize=2)
        axes.set(xlabel=title)
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


def write(folder: Path, results: dict[str, Trials], method: str) -> None:
    columns = {
        title: {name: (rise if title == PERPLEXITY else found)(trials, name) for name in trials[0]}
        for title, trials in results.items()
    }
    by_perplexity = sorted(columns[PERPLEXITY], key=columns[PERPLEXITY].__getitem__)
    columns = {title: {name: column[name] for name in by_perplexity} for title, column in columns.items()}  # for ties
    names = sorted(by_perplexity, key=lambda name: -columns[UNKNOWN][name].value - columns[KNOWN][name].value)
    rows = [["Press", *columns]]
    rows += [[name, *("{} ({} to {})".format(*map(round, own[name])) for own in columns.values())] for name in names]
    perplexity = math.exp(statistics.mean(trial[WHOLE].loss for trial in results[PERPLEXITY]))
    parts = [
        f"# Quality under compression\n\n{method}\n\nWhich press to choose, by these results:\n",
        advice("The question comes after compression", columns[UNKNOWN], higher_is_better=True)
        + advice("The question is in the prompt", columns[KNOWN], higher_is_better=True)
        + advice("The model continues the text", columns[PERPLEXITY], higher_is_better=False),
        "The rows are ranked by the needles found in both cases. Brackets and bars are 95% intervals. Without "
        f"compression, the perplexity is {perplexity:.2f}.\n",
        markdown(rows),
        "![The same results](quality.png)\n",
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "quality.md").write_text("\n".join(parts), encoding="utf-8")
    plot(columns, names, folder / "quality.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--needles", type=int, default=40)
    parser.add_argument("--passages", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=192, help="in a context")
    parser.add_argument("--share", type=float, default=0.25, help="of the context that is kept")
    parser.add_argument("--folder", type=Path, help=f"a local copy of {MODEL}")
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "benchmarks", help="where the results go")
    args = parser.parse_args()
    if args.needles < 1 or args.passages < 2 or args.tokens < 64 or not 0 < args.share <= 1:
        parser.error("it needs at least 1 needle, 2 passages and 64 tokens, and a share above 0 and at most 1")
    if args.folder and not args.folder.is_dir():
        parser.error(f"there is no folder {args.folder}")

    ops = kernels.get_local_kernel(ROOT / "build")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    source = args.folder or MODEL
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="sdpa").to(device)
    torch.manual_seed(0)
    with torch.no_grad():
        results = measure(ops, model, AutoTokenizer.from_pretrained(source), args)
    sizes = f"--needles {args.needles} --passages {args.passages} --tokens {args.tokens} --share {args.share}"
    method = (
        f"`python -m benchmarks.quality {sizes}` after `make build`: {MODEL} in fp32 on "
        f"{torch.cuda.get_device_name() if device == 'cuda' else 'a CPU'}. Each press keeps {args.share:.0%} of "
        f"{args.tokens} tokens from the Python {platform.python_version()} language reference. "
        "[Method](../compression.md#quality)."
    )
    write(args.out, results, method)


if __name__ == "__main__":
    main()
