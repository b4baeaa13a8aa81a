"""Picks the parsers that suit a chat template, by the words that it writes."""

from collections.abc import Collection

from multigraft.text.tool_calls.formats import (
    CALL_FORMATS,
    REASONING_FORMATS,
    CallFormat,
    ReasoningFormat,
)

# The first row whose words are all in the template applies.
_SIGNS = (
    (("[TOOL_CALLS]",), CALL_FORMATS["mistral"]),
    (("<tool_call>", "arguments"), CALL_FORMATS["hermes"]),
    (("<|python_tag|>",), CALL_FORMATS["llama3_json"]),
    (("ipython", '"parameters": '), CALL_FORMATS["llama3_json"]),
)


def calls_of(template: str) -> CallFormat | None:
    return next((found for words, found in _SIGNS if all(w in template for w in words)), None)


def reasoning_of(template: str, added: Collection[str]) -> ReasoningFormat:
    """`added` names the added tokens. An adapter may have learnt <think> under any template."""
    formats = REASONING_FORMATS.values()
    written = [each for each in formats if each.closing in template]
    known = [each for each in formats if each.tokens and all(t in added for t in each.tokens)]
    return next(iter(written + known), ReasoningFormat())
