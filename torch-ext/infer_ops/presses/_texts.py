"""Puts a context into a chat, with room for a question after it."""

import uuid
from typing import Any


def around_question(tokenizer: Any, context: str, **variables: Any) -> tuple[str, str]:
    """The text before a question, which ends with the context, and the text between the question and its answer.

    `variables` go to `apply_chat_template`.
    """
    if tokenizer.chat_template is None:
        return (tokenizer.bos_token or "") + context, "\n"
    mark = uuid.uuid4().hex
    chat = [{"role": "user", "content": context + mark}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, **variables)
    if text.count(mark) != 1:
        raise ValueError("the tokenizer's chat template must show a user's message once, and as it is")
    before, after = text.split(mark)
    return before, after


def dated_start(tokenizer: Any, **variables: Any) -> str:
    """The start of a chat as far as today's date, which Llama 3.2 and gpt-oss put there. Empty if it has none."""
    if tokenizer.chat_template is None or "strftime_now" not in tokenizer.get_chat_template():
        return ""
    mark = uuid.uuid4().hex
    mark_for_date = "{% macro strftime_now(format) %}" + mark + "{% endmacro %}"
    template = mark_for_date + tokenizer.get_chat_template()
    marked, _ = around_question(tokenizer, "", chat_template=template, **variables)
    if mark not in marked:
        return ""
    opening, _ = around_question(tokenizer, "", **variables)
    return opening.removesuffix(marked.rpartition(mark)[2])
