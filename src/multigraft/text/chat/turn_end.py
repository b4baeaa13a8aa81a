"""Find the token with which a chat template ends an answer. That token need not be `eos_token`."""

import re
from collections.abc import Set
from contextlib import suppress

from multigraft.errors import InvalidRequestError
from multigraft.text.tokenizer import Tokenizer

_ANSWER, _NEXT_QUESTION = "zanswerz", "zquestionz"
_SYSTEM = {"role": "system", "content": "a"}
_TURNS = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _ANSWER}]
# Tokenizers also add words and runs of white space, which an answer may hold.
_MARKUP = re.compile(r"\W.*\w.*\W")
# gpt-oss, Gemma 4 and FunctionGemma leave the turn open after a call, and would make up its result.
_CALL_ENDS = "<|call|>", "<|tool_response>"


def turn_end(tokenizer: Tokenizer, ends: Set[int], template: str | None = None) -> set[int]:
    """The token that follows an answer in training, unless one of `ends` does or none does.

    Where another token follows a tool call, that is included.
    """
    table = tokenizer.token_bytes
    names = ("<start_function_response>", *(_CALL_ENDS if table.separate_reasoning else ()))
    call_ends = {table.added[name][0] for name in names if name in table.added}
    for chat in (_TURNS, [_SYSTEM, *_TURNS]):  # Some templates need a system message.
        with suppress(InvalidRequestError):
            return call_ends | _turn_end(tokenizer, ends, template, chat)
    return call_ends


def _turn_end(
    tokenizer: Tokenizer, ends: Set[int], template: str | None, chat: list[dict[str, str]]
) -> set[int]:
    table = tokenizer.token_bytes

    def after_answer(messages: list[dict[str, str]], is_open: bool) -> list[int]:
        text = tokenizer.render_chat(
            messages, chat_template=template, add_generation_prompt=is_open
        )
        text = text.rpartition(_ANSWER)[2].partition(_NEXT_QUESTION)[0]
        names = map(tokenizer.token_name, tokenizer.encode(text, add_special_tokens=False))
        return [
            table.added[name][0]
            for name in names
            if name and name in table.added and name in text  # An unknown token is not in it.
            if name in table.special or _MARKUP.fullmatch(name.strip())
            if name not in table.reasoning_markers  # gpt-oss's <|end|> also closes its reasoning.
        ]

    last, between = after_answer(chat, False), []
    with suppress(InvalidRequestError):  # Some templates take a single turn.
        between = after_answer([*chat, {"role": "user", "content": _NEXT_QUESTION}], True)
    if not ends.isdisjoint({*last} & {*between}):
        return set()
    # A template that ignores add_generation_prompt may open a new answer after the last one.
    if between and last == after_answer(chat, True):
        last = [token for token in last if token in between]
    # Where nothing closes an answer, a model ends it by opening the next turn.
    return {*(last or [token for token in between if token in table.special_ids])[:1]}
