"""A language model answers a question about a long text, in the decoding loop of infer-ops."""

import argparse
import inspect
import os
import random
import resource
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaModel, TextStreamer
from transformers.modeling_layers import GradientCheckpointingLayer

from package import load_package

CACHE = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"
PRESSES = {name.lower(): f"{name}Press" for name in ("SnapKV", "TOVA", "KeyDiff", "Knorm", "StreamingLLM", "Random")}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    parser.add_argument("--prompt-file", type=Path, help="a UTF-8 text and its question (default: a harbour's log)")
    parser.add_argument("--max-new-tokens", type=int, default=48, help="the longest answer (default: 48)")
    parser.add_argument("--temperature", type=float, help="0 is greedy (default: 0, or 1 with any of the next four)")
    parser.add_argument("--top-k", type=int, help="keep the k best tokens")
    parser.add_argument("--top-p", type=float, help="keep the best tokens that hold this share of the probability")
    parser.add_argument("--min-p", type=float, help="keep tokens with this share of the best one's probability")
    parser.add_argument("--seed", type=int, help="repeat a sampled answer")
    parser.add_argument(
        "--speculate",
        type=int,
        nargs="?",
        const=5,
        metavar="N",
        help="draft N tokens a step from the text (default: 5)",
    )
    parser.add_argument(
        "--offload", type=float, nargs="?", const=0, metavar="MIB", help="keep KV in host memory, but for this many MiB"
    )
    parser.add_argument(
        "--budget", type=int, help="compress the KV cache to this many tokens (default with --press: 512)"
    )
    parser.add_argument("--press", choices=PRESSES, help="what chooses those tokens (default with --budget: keydiff)")
    parser.add_argument("--kernel", help="a published copy of the package to trust and run (default: the local build)")
    args = parser.parse_args()
    if args.max_new_tokens < 1:
        parser.error(f"--max-new-tokens must be at least 1, got {args.max_new_tokens}")
    if args.offload is not None and not 0 <= args.offload < 2**40:
        parser.error(f"--offload must be a size in MiB, got {args.offload}")
    if args.budget is not None and not 4 <= args.budget <= 2**23:
        parser.error(f"--budget must be from 4 to {2**23} tokens, got {args.budget}")
    if args.speculate is not None and not 1 <= args.speculate <= 255:
        parser.error(f"--speculate must be from 1 to 255 tokens, got {args.speculate}")
    args.compress = args.budget is not None or args.press is not None
    for flag in "offload", "speculate":
        if args.compress and getattr(args, flag) is not None:
            parser.error(f"--{flag} goes with neither --press nor --budget")
    try:
        args.prompt = harbour_log() if args.prompt_file is None else args.prompt_file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read --prompt-file: {error}")
    if not args.prompt.strip():
        parser.error(f"--prompt-file {args.prompt_file} is empty")
    return args


def harbour_log(days: int = 64) -> str:
    """Routine entries with one that matters in their middle, and a question about that one."""
    pick = random.Random(0).choice
    skies = ["Fog lay on the water", "It rained", "The sky was clear", "A gale blew", "The sea was calm"]
    boats = ["A trawler", "The ferry", "A barge", "A schooner", "The mail boat", "A tug"]
    loads = ["timber", "salt", "coal", "herring", "wool", "barley", "bricks"]
    chores = ["mended the nets", "painted the pier", "cleaned the lamp", "checked the buoys", "oiled the crane"]
    entries = [
        f"Day {day}. {pick(skies)}. {pick(boats)} brought {pick(loads)}, and we {pick(chores)}."
        for day in range(1, days + 1)
    ]
    entries[days // 2] += " The harbour master adopted a cat. The name of the cat is Marmalade."
    return (
        "Here is the log of a harbour.\n\n" + "\n".join(entries) + "\n\nWhat is the name of the harbour master's cat?"
    )


def sampling_options(ops: ModuleType, args: argparse.Namespace) -> dict[str, Any]:
    """All are set, so that the model's own generation config has no say."""
    options: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    given = {name: value for name in options if (value := getattr(args, name)) is not None}
    try:  # before the model is loaded
        ops.sample(torch.zeros(1, 2), **given)
    except ValueError as error:
        sys.exit(f"Bad sampling option: {error}")
    if args.temperature == 0 or not (given or args.seed is not None):
        return {"do_sample": False}
    return options | given | {"do_sample": True, "top_k": max(args.top_k or 0, 0)}


def load_model(name: str, device: torch.device) -> tuple[Any, Any]:
    print(f"Loading {name}", file=sys.stderr)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load --model {name}: {error}")
    return model.to(device), tokenizer


def cache_options(ops: ModuleType, model: Any, args: argparse.Namespace) -> dict[str, Any]:
    """What `generate` needs for a new cache of the kind that the flags ask for."""
    if args.compress:
        press = getattr(ops, PRESSES[args.press or "keydiff"])()
        return {CACHE: ops.hf.CompressedCache(model.config, args.budget or 512, press)}
    if args.offload is None:
        return {}
    return {CACHE: ops.hf.OffloadedCache(model.config, int(args.offload * 2**20))}


def encode(tokenizer: Any, prompt: str) -> torch.Tensor:
    if tokenizer.chat_template is None:
        return tokenizer(prompt, return_tensors="pt").input_ids
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids


class Progress(TextStreamer):
    """Counts the layers that have read the prompt, then prints the answer as it comes and times each token."""

    def __init__(self, model: torch.nn.Module, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        self.hooks = [layer.register_forward_hook(self.show_layer) for layer in self.layers]
        self.times: list[float] = []  # of the prompt, then of each new token

    def show_layer(self, layer: torch.nn.Module, *_: Any) -> None:
        print(f"\rReading: layer {self.layers.index(layer) + 1} of {len(self.layers)}", end="", file=sys.stderr)

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) == 2:
            for hook in self.hooks:
                hook.remove()
            print(file=sys.stderr)
            print("Answer:      ", end="")
        super().put(value)


def back_end(device: torch.device) -> str:
    if device.type == "cuda":
        return f"Triton on {torch.cuda.get_device_name(device)}"
    return "Triton's interpreter on the CPU" if os.environ.get("TRITON_INTERPRET") == "1" else "PyTorch on the CPU"


def peak_memory(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.max_memory_allocated(device) / 2**20:,.0f} MiB on the GPU"
    unit = 1 if sys.platform == "darwin" else 1024
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20:,.0f} MiB in this process"


def full_cache_bytes(model: Any, cache: Any) -> int:
    """What the cache's layers with full attention would hold if they kept every token with the model."""
    config = model.config.get_text_config(decoder=True)
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return cache.get_seq_length() * cache.is_sliding.count(False) * 2 * heads * dim * model.dtype.itemsize


def report_cache(model: Any, cache: Any, kv_bytes: int) -> None:
    host = f", {cache.host_bytes / 2**20:,.0f} MiB of pages in host memory" if hasattr(cache, "host_bytes") else ""
    print(f"KV cache:    {kv_bytes / 2**20:,.0f} MiB with the model{host}")
    if cache is None:
        print("KV saved:    none, without --offload or --budget")
    elif (saved := (full := full_cache_bytes(model, cache)) - cache.device_bytes) > 0:
        print(f"KV saved:    {saved / full:.0%}, {saved / 2**20:,.0f} of {full / 2**20:,.0f} MiB")
    else:
        print("KV saved:    none, on a text this short")


def main() -> None:
    args = parse_arguments()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    ops = load_package(args.kernel)
    options = sampling_options(ops, args)
    model, tokenizer = load_model(args.model, device)

    ids = encode(tokenizer, args.prompt).to(device)
    tokens, limit = ids.shape[1], getattr(model.config, "max_position_embeddings", None)
    if limit is not None and tokens + args.max_new_tokens > limit:
        sys.exit(f"{tokens} prompt tokens and {args.max_new_tokens} new ones exceed the model's {limit} positions.")
    print(f"Back end:    {back_end(device)}")
    print(f"Prompt:      {tokens:,} tokens, ending in: {args.prompt.strip().splitlines()[-1][-100:]}", flush=True)

    options |= {
        "custom_generate": ops.hf.generate,
        "attention_mask": torch.ones_like(ids),
        "prompt_lookup_num_tokens": args.speculate,
        "return_dict_in_generate": True,
        "use_cache": True,
    }
    try:
        if device.type == "cuda":
            print("Compiling the kernels", file=sys.stderr)
            model.generate(
                ids, max_new_tokens=min(4, args.max_new_tokens), **options, **cache_options(ops, model, args)
            )
        if args.seed is not None:
            torch.manual_seed(args.seed % 2**63)
        progress = Progress(model, tokenizer)
        options |= cache_options(ops, model, args)
        stats = model.generate(ids, max_new_tokens=args.max_new_tokens, streamer=progress, **options).stats
    except NotImplementedError as error:
        sys.exit(f"Cannot run --model {args.model}: {error}")

    start, first, *later = progress.times
    print(f"Prefill:     {tokens / (first - start):,.0f} tokens/s")
    if later:
        print(f"Decode:      {len(later) / (later[-1] - first):,.1f} tokens/s, {len(later)} in {stats.steps} steps")
    if args.speculate:
        print(f"Accepted:    {stats.accepted / max(stats.drafted, 1):.0%}, {stats.accepted} of {stats.drafted} drafts")
    report_cache(model, options.get(CACHE), stats.kv_bytes)
    print(f"Peak memory: {peak_memory(device)}")


if __name__ == "__main__":
    main()
