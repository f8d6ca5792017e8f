"""Scores a model on many sums in one call. The worked examples that start every prompt are read only once."""

import itertools
import math
import re
import statistics

from loading import load_model, make_parser
from package import load_package

WORKED_EXAMPLES = "12 + 5 = 17\n3 + 4 = 7\n20 + 11 = 31\n"


def main() -> None:
    parser = make_parser(__doc__, max_new_tokens=4)
    parser.add_argument("--largest", type=int, default=10, help="ask for all sums of 1 to this number (default: 10)")
    args = parser.parse_args()
    if args.largest < 1:
        parser.error(f"--largest must be at least 1, got {args.largest}")
    ops = load_package(args.kernel)
    model, tokenizer = load_model(args.model)

    pairs = list(itertools.product(range(1, args.largest + 1), repeat=2))
    prompts = tokenizer([f"{WORKED_EXAMPLES}{a} + {b} =" for a, b in pairs]).input_ids
    completions = ops.hf.generate_many(model, prompts, max_new_tokens=args.max_new_tokens)

    right = 0
    for (a, b), completion in zip(pairs, completions, strict=True):
        number = re.search(r"\d+", tokenizer.decode(completion.tokens, skip_special_tokens=True))
        if number is not None and int(number[0]) == a + b:
            right += 1
    logprobs = [logprob for completion in completions for logprob in completion.logprobs]
    print(f"Right:      {right} of {len(pairs)}")
    print(f"Perplexity: {math.exp(-statistics.mean(logprobs)):.2f}, of the model's own answers")


if __name__ == "__main__":
    main()
