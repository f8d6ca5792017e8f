"""What fp8 and 4-bit KV cost SmolLM2 in perplexity, retrieval and exact copying. It needs no GPU, but wants one."""

import argparse
import math
import platform
import random
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import kernels
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from .generate.calls import show
from .llama import cache_keyword
from .report import markdown

ROOT = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = 128
SCORED = 512  # the last tokens of a passage
PLACES = "harbour", "castle", "garden", "library", "station", "bridge", "museum", "market"
COPIED_DIGITS = 32
TASKS = "needles", "needles among 8", "copies"
METHOD = f"""\
- **Perplexity** is over the last {SCORED} tokens of each passage. *KL* is the mean divergence there from the exact
  cache's predictions, and *changed* the share of tokens whose first choice differs.
- A **needle** is a sentence with a four-digit code, at another depth in each passage. The passage ends with that
  sentence, and the needle is found if each digit is the model's first choice. **Among 8**, seven other places have
  codes too. A **copy** is a needle of {COPIED_DIGITS} digits.
- A passage is read {PAGE} tokens at a time, so all earlier pages are read in the cache's format.
- A compressed cache has a quarter of the context as its budget and as its `chunk_size`, and its default press.
"""


class Example(NamedTuple):
    task: str
    tokens: list[int]
    answer: int  # how many of its last tokens are scored


def examples(tokenizer: Any, context: int, count: int) -> list[Example]:
    """The passages are stretches of the Python language reference, which comes with Python."""
    text = tokenizer(" ".join(" ".join(topic.split()) for topic in sorted(set(topics.values())))).input_ids
    step = (len(text) - context) // count
    draws = random.Random(0)
    found = []
    for index in range(count):
        passage = text[index * step :][:context]
        depth = (index + 0.5) / count * 0.8
        found.append(Example("perplexity", passage, min(SCORED, context // 2)))
        for task, places, digits in zip(TASKS, (1, len(PLACES), 1), (4, 4, COPIED_DIGITS), strict=True):
            found.append(_with_needles(tokenizer, task, passage, depth, places, digits, draws))
    return found


def _with_needles(
    tokenizer: Any, task: str, passage: list[int], depth: float, places: int, digits: int, draws: random.Random
) -> Example:
    """The needle that is asked for lies at `depth`, and the others anywhere."""
    needles = []
    for place in reversed(PLACES[:places]):
        question = tokenizer(f"\nThe secret code of the {place} is ").input_ids
        answer = tokenizer("".join(draws.choices("0123456789", k=digits))).input_ids
        at = int(len(passage) * (depth if place == PLACES[0] else 0.7 * draws.random()))
        needles.append((at, question + answer + tokenizer(".\n").input_ids))
    tokens = list(passage)
    for at, needle in sorted(needles, reverse=True):
        tokens[at:at] = needle
    ending = question + answer
    return Example(task, tokens[: len(passage) - len(ending)] + ending, len(answer))


def predictions(model: Any, cache: Any, batch: list[Example]) -> list[Tensor]:
    """For each example, the log-probabilities `[answer, V]` of its scored tokens."""
    ids = torch.tensor([example.tokens for example in batch], device=model.device)
    longest = max(example.answer for example in batch)
    states = []
    for chunk in ids.split(PAGE, 1):
        states.append(model.model(chunk, **{cache_keyword(model): cache}).last_hidden_state)
    last = torch.cat(states, 1)[:, -longest - 1 : -1]
    pairs = zip(last, batch, strict=True)
    return [model.lm_head(own[-example.answer :]).float().log_softmax(1) for own, example in pairs]


def figures(batch: list[Example], results: list[Tensor], exact: list[Tensor]) -> list[str]:
    losses = []
    divergences = []
    changed = []
    found = dict.fromkeys(TASKS, 0)
    for example, own, reference in zip(batch, results, exact, strict=True):
        targets = torch.tensor(example.tokens[-example.answer :], device=own.device)
        if example.task in found:
            found[example.task] += bool((own.argmax(1) == targets).all())
            continue
        losses.append(torch.stack([-each.gather(1, targets[:, None]).mean() for each in (own, reference)]))
        divergences.append((reference.exp() * (reference - own)).sum(1).mean())
        changed.append((own.argmax(1) != reference.argmax(1)).float().mean())
    loss, exact_loss = torch.stack(losses).mean(0).tolist()
    return [
        f"{math.exp(loss):.3f}",
        f"{math.exp(loss - exact_loss) - 1:+.1%}",
        f"{float(torch.stack(divergences).mean()):.4f}",
        f"{float(torch.stack(changed).mean()):.1%}",
        *(f"{count} of {len(losses)}" for count in found.values()),
    ]


def table(ops: Any, model: Any, batch: list[Example], context: int) -> str:
    caches = {}
    for kv_format in None, "fp8", "int4":
        caches[kv_format or "Exact"] = ops.hf.OffloadedCache(model.config, 2**40, workspace=2**32, kv_format=kv_format)
    for kv_format in None, "int4":
        name = "Compressed" if kv_format is None else f"Compressed, {kv_format}"
        caches[name] = ops.hf.CompressedCache(model.config, context // 4, chunk_size=context // 4, kv_format=kv_format)

    heading = [f"{context:,} tokens", "Perplexity", "Over exact", "KL", "Changed", *map(str.capitalize, TASKS)]
    lines = [show(*heading)]
    exact = None
    for name, cache in caches.items():
        results = predictions(model, cache, batch)
        cache.reset()
        exact = exact or results
        lines.append(show(name, *figures(batch, results, exact)))
    return markdown(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passages", type=int, default=20)
    parser.add_argument("--contexts", type=int, nargs="+", default=[1024, 4096], help="in tokens")
    parser.add_argument("--folder", help=f"a local copy of {MODEL}")
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "benchmarks", help="where the results go")
    args = parser.parse_args()
    ops = kernels.get_local_kernel(ROOT / "build")
    has_gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if has_gpu else torch.float32
    source = args.folder or MODEL
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, attn_implementation=ops.hf.register())
    model = model.to("cuda" if has_gpu else "cpu")
    tokenizer = AutoTokenizer.from_pretrained(source)
    with torch.no_grad():
        tables = [table(ops, model, examples(tokenizer, context, args.passages), context) for context in args.contexts]
    place = f"bf16 on {torch.cuda.get_device_name()}" if has_gpu else "fp32 on the CPU"
    heading = (
        f"# Quality in each KV format\n\n`python -m benchmarks.quality_formats` after `make build`: {MODEL} "
        f"in {place}, on {args.passages} passages of the Python {platform.python_version()} language reference.\n"
    )
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "quality_formats.md").write_text("\n".join([heading, *tables, METHOD]), encoding="utf-8")


if __name__ == "__main__":
    main()
