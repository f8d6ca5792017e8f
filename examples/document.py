"""Answers several questions about one document, which the model reads only once."""

import sys
import time
from pathlib import Path

from harbour import QUESTION, harbour_log
from loading import encode, load_model, make_parser, read_text
from package import load_package

QUESTIONS = [QUESTION, "Which animal did the harbour master adopt?"]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("questions", nargs="*", default=QUESTIONS, help="(default: two about the harbour's log)")
    parser.add_argument("--document", type=Path, help="a UTF-8 text (default: a harbour's log)")
    parser.add_argument("--cache-file", type=Path, help="keeps what the model has read, for the next run")
    args = parser.parse_args()
    document = harbour_log() if args.document is None else read_text(parser, "--document", args.document)
    if args.cache_file is not None and not args.cache_file.parent.is_dir():
        parser.error(f"--cache-file must be in a folder that exists, got {args.cache_file}")
    ops = load_package(args.kernel)
    model, tokenizer = load_model(args.model)

    cache = ops.hf.PagedCache(model.config)
    if args.cache_file is not None and args.cache_file.exists():
        try:
            cache = ops.hf.load_cache(args.cache_file, model.config)
        except (OSError, ValueError) as error:
            sys.exit(f"Cannot use --cache-file: {error}")

    for question in args.questions:
        # The document comes first, since only the start of a prompt can be shared.
        prompt = encode(tokenizer, f"{document}\n\n{question}")
        start = time.perf_counter()
        [answer] = ops.hf.generate_many(
            model, [prompt], max_new_tokens=args.max_new_tokens, cache=cache, progress=False
        )
        seconds = time.perf_counter() - start
        print(f"Question: {question}")
        print(f"Answer:   {tokenizer.decode(answer.tokens, skip_special_tokens=True)}")
        print(f"Time:     {seconds:.2f} s, for a prompt of {len(prompt):,} tokens")

    if args.cache_file is not None:
        cache.save(args.cache_file)


if __name__ == "__main__":
    main()
