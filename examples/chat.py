"""A chat in the terminal: type a line, and get an answer. A PagedCache keeps earlier turns from being read again."""

import sys

import torch
from transformers import TextStreamer

from loading import CACHE, encode_chat, load_model, make_parser
from package import load_package


def main() -> None:
    args = make_parser(__doc__).parse_args()
    ops = load_package(args.kernel)
    model, tokenizer = load_model(args.model)

    cache = ops.hf.PagedCache(model.config)
    messages = []
    print("Type a message. Ctrl-D ends the chat.", file=sys.stderr)
    for line in sys.stdin:
        if not line.strip():
            continue
        messages.append({"role": "user", "content": line.strip()})
        # Pass the whole chat each time. The cache finds the part that it already holds.
        ids = torch.tensor([encode_chat(tokenizer, messages)], device=model.device)
        tokens = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            custom_generate=ops.hf.generate,
            max_new_tokens=args.max_new_tokens,
            streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
            **{CACHE: cache},
        )
        answer = tokenizer.decode(tokens[0, ids.shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})


if __name__ == "__main__":
    main()
