"""A long text for the examples to ask about."""

import random

QUESTION = "What is the name of the harbour master's cat?"


def harbour_log(days: int = 64) -> str:
    """Routine entries, with one that matters in their middle."""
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
    return "Here is the log of a harbour.\n\n" + "\n".join(entries)
