"""Picks the parsers that suit a chat template, by the words that it writes."""

from collections.abc import Collection

from multigraft.text.tool_calls.formats import (
    CALL_FORMATS,
    REASONING_FORMATS,
    CallFormat,
    ReasoningFormat,
)

# vLLM has no name for what Phi-4-mini writes under its own template, nor for Granite 3.3's tags.
_PHI4_MINI = CallFormat("<|tool_call|>", "<|/tool_call|>", may_be_bare=True, is_list=True)
_GRANITE_TAGS = ReasoningFormat(before_answer="<response>", after_answer="</response>")

# The first row whose words are all in the template applies.
_SIGNS = (
    (("[TOOL_CALLS]",), CALL_FORMATS["mistral"]),
    (("<|channel|>", "functions."), CALL_FORMATS["openai"]),
    (("<|tool_call>", "call:"), CALL_FORMATS["gemma4"]),
    (("<start_function_call>",), CALL_FORMATS["functiongemma"]),
    (("<tool_call>", "<function=", "<parameter="), CALL_FORMATS["qwen3_xml"]),
    (("<arg_key>",), None),  # GLM's syntax, within Hermes' markers
    (("<|start_of_role|>", "<|tool_call|>"), CALL_FORMATS["granite"]),
    (("<tool_call>", "arguments"), CALL_FORMATS["hermes"]),
    (("<TOOLCALL>",), CALL_FORMATS["nemotron_json"]),
    (("<|tool_call_start|>",), CALL_FORMATS["lfm2"]),
    (("List of tools: ", "<|im_start|>"), CALL_FORMATS["lfm2"]),
    (("<function_calls>", "<functions>"), CALL_FORMATS["olmo3"]),
    (("functools[",), CALL_FORMATS["phi4_mini_json"]),
    (("<|tool|>", "<|/tool|>"), _PHI4_MINI),
    (("[func_name1(",), CALL_FORMATS["pythonic"]),
    (("<|python_tag|>",), CALL_FORMATS["llama3_json"]),
    (("ipython", '"parameters": '), CALL_FORMATS["llama3_json"]),
)


def calls_of(template: str) -> CallFormat | None:
    return next((found for words, found in _SIGNS if all(w in template for w in words)), None)


def reasoning_of(
    template: str, added: Collection[str], flagged: ReasoningFormat | None = None
) -> ReasoningFormat:
    """`added` names the added tokens. An adapter may have learnt <think> under any template."""
    if flagged in (None, REASONING_FORMATS["granite"]) and "<response></response>" in template:
        return _GRANITE_TAGS
    formats = REASONING_FORMATS.values()
    written = [each for each in formats if each.closing in template]
    known = [each for each in formats if each.tokens and all(t in added for t in each.tokens)]
    return flagged or next(iter(written + known), ReasoningFormat())
