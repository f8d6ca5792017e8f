"""Sampling and speculative verification without a sort.

One launch, the *survey*, reads the logits with the whole card and summarises each row. Whatever follows works from
that summary, and reads again only the parts of a row that can matter. The files here share these terms:

- A *group* is a run of neighbouring tokens, usually 128. Its *peak* is its largest logit. The row's largest is `top`.
- A token's *weight* is its probability over that of the row's best token. A group's *mass* is its summed weight.
- Top-k, top-p and min-p together come down to one threshold on the logits, with a rule for ties: the *cut*.
- A group is *active* if its peak reaches some bound, so that it may hold tokens above the cut.

Long branches that are seldom taken are functions with `noinline`. Otherwise the compiler moves their work out of the
loops around them, and every row pays for it.
"""
