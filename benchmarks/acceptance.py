"""The share of drafts that each mode of `verify` accepts, for a real model and a 4-bit copy of it. Needs no GPU."""

from pathlib import Path
from typing import Any

import kernels
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Write a short story about a lighthouse keeper.",
    "Explain how a hash table works.",
    "Give me a recipe for lentil soup.",
    "What should I see on a weekend in Lisbon?",
]
SETTINGS: dict[str, dict[str, Any]] = {
    "temperature 1": {},
    "temperature 0.7, top-p 0.9": {"temperature": 0.7, "top_p": 0.9},
    "temperature 0.7, top-k 50, top-p 0.9": {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
}
ANSWER_TOKENS = 96
SEEDS = 6


def round_to_four_bits(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            groups = module.weight.view(-1, 32)
            step = groups.abs().amax(1, keepdim=True).clamp_min(1e-9) / 7
            groups.copy_((groups / step).round() * step)


def both_logits() -> tuple[Tensor, Tensor]:
    """The model's and the drafter's, along answers that the model sampled."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    texts = []
    for prompt in PROMPTS:
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        texts.append(model.generate(**chat, do_sample=True, min_new_tokens=ANSWER_TOKENS, max_new_tokens=ANSWER_TOKENS))

    def logits() -> Tensor:
        return torch.cat([model(text).logits[0, -ANSWER_TOKENS - 1 : -1] for text in texts])

    target = logits()
    round_to_four_bits(model.model.layers)
    draft = logits()
    return target, draft


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    ops = kernels.get_local_kernel(Path(__file__).resolve().parent.parent / "build")
    target, draft = both_logits()
    print("| Options | Rejection sampling | Coupled | Coupled, drafter on another seed |\n|---|--:|--:|--:|")
    for name, options in SETTINGS.items():
        target_probs = ops.filter_logits(target, **options).softmax(1)
        draft_probs = ops.filter_logits(draft, **options).softmax(1)
        # Rejection sampling accepts the overlap, and independent draws agree with the sum of the products.
        rejection = target_probs.minimum(draft_probs).sum(1).mean()
        independent = (target_probs * draft_probs).sum(1).mean()
        coupled = 0.0
        for seeds in torch.arange(SEEDS * len(target)).view(SEEDS, -1):
            agree = ops.sample(target, **options, seed=seeds) == ops.sample(draft, **options, seed=seeds)
            coupled += float(agree.float().mean()) / SEEDS
        print(f"| {name} | {rejection:.0%} | {coupled:.0%} | {independent:.0%} |")


if __name__ == "__main__":
    main()
