"""Puts a context into a chat, with room for a question after it."""

import uuid
from typing import Any


def around_question(tokenizer: Any, context: str, enable_thinking: bool) -> tuple[str, str]:
    """The text before a question, which ends with the context, and the text between the question and its answer."""
    if tokenizer.chat_template is None:
        return (tokenizer.bos_token or "") + context, "\n"
    mark = uuid.uuid4().hex
    chat = [{"role": "user", "content": context + mark}]
    text = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=False, enable_thinking=enable_thinking
    )
    if text.count(mark) != 1:
        raise ValueError("the tokenizer's chat template must show a user's message once, and as it is")
    before, after = text.split(mark)
    return before, after
