"""The share of drafts that `hf.generate` accepts on a real model. Needs no GPU."""

import copy
from pathlib import Path
from typing import Any

import kernels
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from .acceptance import MODEL, PROMPTS, round_to_four_bits
from .report import markdown

NEW_TOKENS = 48
DRAFTS = 4
TASKS = {
    "Editing": [
        "Correct the spelling: The ferry leevs the harbour at noon, calls at both islands, and is back befor dark.",
        "Rename x to total in this code:\n\ndef add(values):\n    x = 0\n    for value in values:\n        x += value\n"
        "    return x",
        "Put this in the past tense: The keeper climbs the stairs, cleans the lamp and writes the weather in the log.",
        'Add "city": "Lisbon" to this JSON: {"name": "Ana Costa", "age": 31, "languages": ["Portuguese", "French"]}',
    ],
    "Open questions": PROMPTS,
}
SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {},
    "temperature 0.7, top-p 0.9": {"do_sample": True, "temperature": 0.7, "top_k": 0, "top_p": 0.9},
}


@torch.no_grad()
def main() -> None:
    ops = kernels.get_local_kernel(Path(__file__).resolve().parent.parent / "build")
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    assistant = copy.deepcopy(model)
    round_to_four_bits(assistant.model.layers)
    drafters = {
        "Prompt lookup": {"prompt_lookup_num_tokens": DRAFTS},
        "4-bit copy as assistant": {"assistant_model": assistant, "num_assistant_tokens": DRAFTS},
    }
    lines = [["Prompts", *drafters]]
    for task, prompts in TASKS.items():
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        for name, sampling in SAMPLING.items():
            row = [f"{task}, {name}"]
            for drafter in drafters.values():
                torch.manual_seed(0)
                output = model.generate(
                    **inputs,
                    **sampling,
                    **drafter,
                    max_new_tokens=NEW_TOKENS,
                    custom_generate=ops.hf.generate,
                    return_dict_in_generate=True,
                )
                stats = output.stats
                row.append(f"{stats.accepted / stats.drafted:.0%} of {stats.drafted}")
            lines.append(row)
    print(markdown(lines))


if __name__ == "__main__":
    main()
