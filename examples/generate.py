"""A language model answers a question about a long text, with its attention and sampling run by infer-ops."""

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
    args.compress = args.budget is not None or args.press is not None
    if args.compress and args.offload is not None:
        parser.error("--offload goes with neither --press nor --budget")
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


def make_sampler(ops: ModuleType, args: argparse.Namespace) -> Any:
    names = "temperature", "top_k", "top_p", "min_p", "seed"
    given = {name: value for name in names if (value := getattr(args, name)) is not None}
    sampler = ops.hf.SamplingProcessor(**given or {"temperature": 0.0})
    try:  # a bad value shows at the first call, which should come before the model is loaded
        sampler(torch.zeros(1, 1, dtype=torch.int64), torch.zeros(1, 2))
    except ValueError as error:
        sys.exit(f"Bad sampling option: {error}")
    return sampler


def load_model(name: str, attention: str, device: torch.device) -> tuple[Any, Any]:
    print(f"Loading {name}", file=sys.stderr)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation=attention)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load --model {name}: {error}")
    return model.to(device), tokenizer


def cache_options(ops: ModuleType, model: Any, args: argparse.Namespace) -> dict[str, Any]:
    """What `generate` needs for a new cache of the kind that the flags ask for."""
    if args.compress:
        press = getattr(ops, PRESSES[args.press or "keydiff"])()
        return {CACHE: ops.hf.CompressedCache(model.config, args.budget or 512, press), "prefill_chunk_size": 8192}
    if args.offload is None:
        return {}
    return {CACHE: ops.hf.OffloadedCache(model.config, int(args.offload * 2**20)), "prefill_chunk_size": 8192}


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


def main() -> None:
    args = parse_arguments()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    ops = load_package(args.kernel)
    sampler = make_sampler(ops, args)
    model, tokenizer = load_model(args.model, ops.hf.register(), device)

    ids = encode(tokenizer, args.prompt).to(device)
    tokens, limit = ids.shape[1], getattr(model.config, "max_position_embeddings", None)
    if limit is not None and tokens + args.max_new_tokens > limit:
        sys.exit(f"{tokens} prompt tokens and {args.max_new_tokens} new ones exceed the model's {limit} positions.")
    print(f"Back end:    {back_end(device)}")
    print(f"Prompt:      {tokens:,} tokens, ending in: {args.prompt.strip().splitlines()[-1][-100:]}", flush=True)

    options: dict[str, Any] = {
        "attention_mask": torch.ones_like(ids),
        "do_sample": False,
        "logits_processor": [sampler],
    }
    if device.type == "cuda":
        print("Compiling the kernels", file=sys.stderr)
        model.generate(ids, max_new_tokens=min(4, args.max_new_tokens), **options, **cache_options(ops, model, args))
    progress = Progress(model, tokenizer)
    options |= cache_options(ops, model, args)
    model.generate(ids, max_new_tokens=args.max_new_tokens, streamer=progress, **options)

    start, first, *later = progress.times
    print(f"Prefill:     {tokens / (first - start):,.0f} tokens/s")
    if later:
        print(f"Decode:      {len(later) / (later[-1] - first):,.1f} tokens/s")
    if args.offload is not None:
        sizes = options[CACHE].device_bytes / 2**20, options[CACHE].host_bytes / 2**20
        print("KV cache:    {:,.0f} MiB with the model, {:,.0f} MiB of pages in host memory".format(*sizes))
    if args.compress:
        size = options[CACHE].device_bytes / 2**20
        print(f"KV cache:    {size:,.0f} MiB, for {args.budget or 512:,} of {options[CACHE].get_seq_length():,} tokens")
    print(f"Peak memory: {peak_memory(device)}")


if __name__ == "__main__":
    main()
