"""A language model answers a question about a long text or an image, in the decoding loop of infer-ops."""

import argparse
import os
import resource
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from transformers import TextStreamer
from transformers.modeling_layers import GradientCheckpointingLayer

from harbour import QUESTION, harbour_log
from loading import CACHE, TEXT_MODEL, encode, encode_with_images, load_model, make_parser, read_image, read_text
from package import load_package

MIB = 2**20
IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_QUESTION = "Describe this image."
PRESSES = {name.lower(): f"{name}Press" for name in ("SnapKV", "TOVA", "KeyDiff", "Knorm", "StreamingLLM", "Random")}


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("--prompt-file", type=Path, help="a UTF-8 text and its question (default: a harbour's log)")
    parser.set_defaults(model=None)
    parser.add_argument(
        "--image",
        type=Path,
        action="append",
        help=f"ask about this image; may be repeated (default model: {IMAGE_MODEL})",
    )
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
    parser.add_argument("--kv-format", choices=("fp8", "int4"), help="store the KV cache in fewer bits")
    args = parser.parse_args()

    args.compress = args.budget is not None or args.press is not None
    check_arguments(parser, args)
    args.images = [read_image(parser, "--image", path) for path in args.image or ()]
    args.model = args.model or (IMAGE_MODEL if args.images else TEXT_MODEL)
    if args.prompt_file is None:
        args.prompt = IMAGE_QUESTION if args.images else f"{harbour_log()}\n\n{QUESTION}"
    else:
        args.prompt = read_text(parser, "--prompt-file", args.prompt_file)
    return args


def check_arguments(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if args.offload is not None and not 0 <= args.offload < 2**40:
        parser.error(f"--offload must be a size in MiB, got {args.offload}")
    if args.budget is not None and not 4 <= args.budget <= 2**23:
        parser.error(f"--budget must be from 4 to {2**23} tokens, got {args.budget}")
    if args.speculate is not None and not 1 <= args.speculate <= 255:
        parser.error(f"--speculate must be from 1 to 255 tokens, got {args.speculate}")
    if args.compress and args.offload is not None:
        parser.error("--offload goes with neither --press nor --budget")


def sampling_options(ops: ModuleType, args: argparse.Namespace) -> dict[str, Any]:
    """All are set, so that the model's own generation config has no say."""
    options: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    given = {name: getattr(args, name) for name in options if getattr(args, name) is not None}
    try:  # before the model is loaded
        ops.sample(torch.zeros(1, 2), **given)
    except ValueError as error:
        sys.exit(f"Bad sampling option: {error}")
    wants_sampling = bool(given) or args.seed is not None
    if args.temperature == 0 or not wants_sampling:
        return {"do_sample": False}
    return options | given | {"do_sample": True, "top_k": max(args.top_k or 0, 0)}


def cache_options(ops: ModuleType, model: Any, args: argparse.Namespace) -> dict[str, Any]:
    """What `generate` needs for a new cache of the kind that the flags ask for."""
    if args.compress:
        press = getattr(ops, PRESSES[args.press or "keydiff"])()
        return {CACHE: ops.hf.CompressedCache(model.config, args.budget or 512, press, kv_format=args.kv_format)}
    if args.offload is not None:
        return {CACHE: ops.hf.OffloadedCache(model.config, int(args.offload * MIB), kv_format=args.kv_format)}
    if args.kv_format is not None:
        return {CACHE: ops.hf.PagedCache(model.config, kv_format=args.kv_format)}
    return {}


def model_inputs(model: Any, tokenizer: Any, args: argparse.Namespace) -> dict[str, Any]:
    if args.images:
        return dict(encode_with_images(tokenizer, args.prompt, args.images).to(model.device, model.dtype))
    ids = torch.tensor([encode(tokenizer, args.prompt)], device=model.device)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


class Progress(TextStreamer):
    """Counts the layers that have read the prompt, then prints the answer as it comes and times each token."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        modules = model.get_decoder().modules()
        self.layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
        self.hooks = [layer.register_forward_hook(self.show_layer) for layer in self.layers]
        self.times: list[float] = []  # of the prompt, then of each new token

    def show_layer(self, layer: torch.nn.Module, *_: Any) -> None:
        print(f"\rReading: layer {self.layers.index(layer) + 1} of {len(self.layers)}", end="", file=sys.stderr)

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        is_first_new_token = len(self.times) == 2
        if is_first_new_token:
            for hook in self.hooks:
                hook.remove()
            print(file=sys.stderr)
            print("Answer:      ", end="")
        super().put(value)


def back_end(device: torch.device) -> str:
    if device.type == "cuda":
        return f"Triton on {torch.cuda.get_device_name(device)}"
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "Triton's interpreter on the CPU"
    return "PyTorch on the CPU"


def in_mib(size: int) -> str:
    return f"{size / MIB:,.0f} MiB"


def peak_memory(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{in_mib(torch.cuda.max_memory_allocated(device))} on the GPU"
    unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return f"{in_mib(peak_bytes)} in this process"


def full_cache_bytes(model: Any, cache: Any) -> int:
    """What the cache's layers with full attention would hold if they kept every token with the model."""
    config = model.config.get_text_config(decoder=True)
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    full_layers = sum(getattr(layer, "is_sliding", None) is False for layer in cache.layers)
    token_bytes = 2 * heads * dim * model.dtype.itemsize  # a key and a value
    return cache.get_seq_length() * full_layers * token_bytes


def report_cache(model: Any, cache: Any, kv_bytes: int) -> None:
    places = f"{in_mib(kv_bytes)} with the model"
    if hasattr(cache, "host_bytes"):
        places += f", {in_mib(cache.host_bytes)} of pages in host memory"
    print(f"KV cache:    {places}")
    if cache is None:
        print("KV saved:    none, without --offload, --budget or --kv-format")
        return
    if not cache.layers:  # a PagedCache keeps spare pages, so its size says little
        print(f"KV saved:    by storing it as {cache.kv_format}")
        return
    full = full_cache_bytes(model, cache)
    saved = full - cache.device_bytes
    if saved > 0:
        print(f"KV saved:    {saved / full:.0%}, {saved / MIB:,.0f} of {in_mib(full)}")
    else:
        print("KV saved:    none, on a text this short")


def report_speed(times: list[float], prompt_tokens: int, steps: int) -> None:
    start, first, *later = times
    print(f"Prefill:     {prompt_tokens / (first - start):,.0f} tokens/s")
    if later:
        rate = len(later) / (later[-1] - first)
        print(f"Decode:      {rate:,.1f} tokens/s, {len(later)} in {steps} steps")


def main() -> None:
    args = parse_arguments()
    ops = load_package(args.kernel)
    options = sampling_options(ops, args)
    model, tokenizer = load_model(args.model, for_images=bool(args.images))
    device = model.device

    inputs = model_inputs(model, tokenizer, args)
    tokens = inputs["input_ids"].shape[1]
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit is not None and tokens + args.max_new_tokens > limit:
        sys.exit(f"{tokens} prompt tokens and {args.max_new_tokens} new ones exceed the model's {limit} positions.")
    last_line = args.prompt.strip().splitlines()[-1]
    print(f"Back end:    {back_end(device)}")
    print(f"Prompt:      {tokens:,} tokens, ending in: {last_line[-100:]}", flush=True)

    options |= inputs | {
        "custom_generate": ops.hf.generate,
        "prompt_lookup_num_tokens": args.speculate,
        "return_dict_in_generate": True,
        "use_cache": True,
    }
    try:
        if device.type == "cuda":
            print("Compiling the kernels", file=sys.stderr)
            warm_up_tokens = min(4, args.max_new_tokens)
            model.generate(max_new_tokens=warm_up_tokens, **options, **cache_options(ops, model, args))
        if args.seed is not None:
            torch.manual_seed(args.seed % 2**63)
        progress = Progress(model, tokenizer)
        options |= cache_options(ops, model, args)
        stats = model.generate(max_new_tokens=args.max_new_tokens, streamer=progress, **options).stats
    except NotImplementedError as error:
        sys.exit(f"Cannot run --model {args.model}: {error}")

    report_speed(progress.times, tokens, stats.steps)
    if args.speculate:
        share = stats.accepted / max(stats.drafted, 1)
        print(f"Accepted:    {share:.0%}, {stats.accepted} of {stats.drafted} drafts")
    report_cache(model, options.get(CACHE), stats.kv_bytes)
    print(f"Peak memory: {peak_memory(device)}")


if __name__ == "__main__":
    main()
