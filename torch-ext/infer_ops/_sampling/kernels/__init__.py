"""Sampling and speculative verification without a sort.

One launch surveys the logits with the whole card, and stores each group's largest logit and summed weight. Whatever
follows works from that summary, and reads again only the groups that can matter.
"""
