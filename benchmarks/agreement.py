"""Compares what our presses keep with kvpress's, which needs an older transformers and so an environment of its own.

python -m benchmarks.agreement record kept.pt    # where kvpress is installed
python -m benchmarks.agreement compare kept.pt   # here, after `make build`
"""

import argparse
import collections
import contextlib
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from .llama import cache_keyword

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 512
LATER_TOKENS = 8
LEAST_AGREEMENT = 0.999
SCORERS = "Knorm", "KeyDiff", "StreamingLLM", "SnapKV", "TOVA", "ExpectedAttention", "ObservedAttention"

# Each takes either package.
PRESSES: dict[str, Callable[[Any], Any]] = {
    **{name: lambda p, name=name: getattr(p, f"{name}Press")(0.5) for name in SCORERS},  # type: ignore[misc]
    "Block(Knorm)": lambda p: p.BlockPress(p.KnormPress(0.5)),
    "AdaKV(SnapKV)": lambda p: p.AdaKVPress(p.SnapKVPress(0.5)),
    "CriticalKV(SnapKV)": lambda p: p.CriticalKVPress(p.SnapKVPress(0.5)),
    "CriticalAdaKV(SnapKV)": lambda p: p.CriticalAdaKVPress(p.SnapKVPress(0.5)),
    "PyramidKV": lambda p: p.PyramidKVPress(0.5, window_size=16, beta=4),
    "PerLayerCompression(SnapKV)": lambda p: p.PerLayerCompressionPress(p.SnapKVPress(), [0.25, 0.5, 0.75] * 10),
    "Chunk(KeyDiff)": lambda p: p.ChunkPress(p.KeyDiffPress(0.5), 100),
    "ChunkKV(SnapKV)": lambda p: p.ChunkKVPress(p.SnapKVPress(0.5)),
    "Composed(SnapKV, Knorm)": lambda p: p.ComposedPress([p.SnapKVPress(0.25), p.KnormPress(1 / 3)]),
    "KeyRerotation(SnapKV)": lambda p: p.KeyRerotationPress(p.SnapKVPress(0.5)),
    "PrefillDecoding(SnapKV, Knorm)": lambda p: p.PrefillDecodingPress(
        p.SnapKVPress(0.25), p.DecodingPress(p.KnormPress(), compression_interval=3, target_size=TOKENS // 2)
    ),
    "KVzip": lambda p: p.KVzipPress(0.5, chunk_size=200),
    "KVzip, layerwise and plus": lambda p: p.KVzipPress(0.5, layerwise=True, kvzip_plus_normalization=True),
}


@torch.no_grad()
def outcome(package: Any, name: str, model: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Which tokens each layer and head holds once all have been read, and the logits of the last."""
    is_ours = package.__name__ != "kvpress"
    model.set_attn_implementation("eager" if name == "ObservedAttention" and not is_ours else "sdpa")
    cache = DynamicCache()
    written = _watch(cache)
    options = {cache_keyword(model): cache, "logits_to_keep": 1}
    with contextlib.ExitStack() as block:
        block.enter_context(PRESSES[name](package)(model))
        model(input_ids=ids[:, :TOKENS], **options)
        if not is_ours and "Decoding" not in name:  # as in its pipeline
            block.close()
        for own in written.values():
            del own[1:]  # what kvpress's KVzip has read on trial
        start = cache.get_seq_length() if "Rerotation" in name and not is_ours else TOKENS
        for step, token in enumerate(ids[:, TOKENS:].split(1, 1)):
            logits = model(input_ids=token, position_ids=torch.tensor([[start + step]]), **options).logits

    # A token is known by its key. If that has turned, it is known by its value, which in layer 0 equal tokens share.
    part = 1 if "Rerotation" in name else 0
    masks = []
    for index, layer in enumerate(cache.layers):
        every = torch.cat([pair[part] for pair in written[index]], 2)[0]
        held = (layer.keys, layer.values)[part][0]
        places = torch.cdist(held, every, compute_mode="donot_use_mm_for_euclid_dist").argmin(2)
        is_read = _is_read(layer, model.model.layers[index].self_attn)
        masks.append(torch.zeros(every.shape[:2]).scatter_add(1, places, is_read.float()) > 0)
    return torch.stack(masks), logits[0, -1]


def _watch(cache: Any) -> dict[int, list[tuple[Tensor, Tensor]]]:
    """The keys and values that each layer is given."""
    written = collections.defaultdict(list)
    update = cache.update

    def remember(keys: Tensor, values: Tensor, layer: int, *rest: Any, **options: Any) -> Any:
        written[layer].append((keys.clone(), values.clone()))
        return update(keys, values, layer, *rest, **options)

    cache.update = remember
    return written


def _is_read(layer: Any, attention: Any) -> Tensor:
    """`[Hkv, held]`. Where heads differ, each project holds more tokens than attention reads."""
    is_read = torch.ones(layer.keys.shape[:3], dtype=torch.bool)
    if getattr(attention, "masked_key_indices", None) is not None:
        is_read[attention.masked_key_indices] = False
    if hasattr(layer, "record") and layer.record.real is not None:
        is_read[..., : layer.record.kept] = layer.record.real
    return is_read[0]


def in_common(ours: Tensor, theirs: Tensor) -> float:
    return float((ours & theirs).sum() / max(ours.sum(), theirs.sum()))


def record(file: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": topics["import"]}], tokenize=False)
    ids = tokenizer(chat, return_tensors="pt", add_special_tokens=False).input_ids[:, : TOKENS + LATER_TOKENS]
    kvpress = importlib.import_module("kvpress")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    torch.save((ids, {name: outcome(kvpress, name, model, ids) for name in PRESSES}), file)


def compare(file: Path) -> None:
    import kernels  # kvpress's environment need not have it

    ids, recorded = torch.load(file)
    ops = kernels.get_local_kernel(Path(__file__).resolve().parent.parent / "build")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    print("| Press | Kept positions in common | Largest difference in later logits |\n|---|--:|--:|")
    failed = []
    for name, (they_keep, their_logits) in recorded.items():
        we_keep, our_logits = outcome(ops, name, model, ids)
        share = in_common(we_keep, they_keep)
        print(f"| {name} | {share:.2%} | {(our_logits - their_logits).abs().max():.0e} |", flush=True)
        if share < LEAST_AGREEMENT:
            failed.append(name)
    if failed:
        sys.exit(f"these agree on less than {LEAST_AGREEMENT:.1%}: {', '.join(failed)}")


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
