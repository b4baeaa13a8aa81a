"""How models write tool calls and reasoning, under the names of vLLM's parsers."""

import re
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

_TOKEN = re.compile(r"<[^>]+>|\[[^\]]+\]")

# gpt-oss's harmony format, in which an answer is several messages with a header each.
CHANNEL, CONSTRAIN, MESSAGE = "<|channel|>", "<|constrain|>", "<|message|>"
END, START = "<|end|>", "<|start|>"
NEXT_MESSAGE = f"{END}{START}assistant"


@dataclass(frozen=True)
class CallFormat:
    """Markers around a call, or around a list of calls."""

    opening: str = ""
    closing: str = ""  # which the end of the text may stand in for
    syntax: Literal["json", "python", "xml", "gemma", "harmony"] = "json"
    other_opening: str = ""
    may_be_bare: bool = False  # at the start of the answer, or after another call
    is_list: bool = False  # as the model writes its calls; the parser takes a lone one too
    separator: str = ""
    quote: str = ""  # around a string that has no escapes
    # With these, a call may also be a name, perhaps an id, and then an object of arguments.
    before_id: str = ""
    before_arguments: str = ""
    needs_short_ids: bool = False  # in the history, or the model's template raises
    # The output is either calls or a JSON answer, which may quote a marker or name a tool. A bare
    # call in JSON is then an object that has "parameters".
    is_beside_json: bool = False

    @property
    def openings(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opening, self.other_opening)))

    @property
    def opens_list(self) -> bool:
        """Whether the list's bracket is part of the marker, which is otherwise a common word."""
        return self.opening.endswith("[")

    @property
    def markers(self) -> frozenset[str]:
        if self.syntax == "harmony":
            return frozenset((CHANNEL, CONSTRAIN, MESSAGE, END, START))
        others = self.closing, self.quote, self.before_id, self.before_arguments
        return frozenset(filter(None, self.openings + others))


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str = "<think>"
    closing: str = "</think>"
    before_answer: str = ""  # which an answer without reasoning has too
    after_answer: str = ""
    # The key of a message that holds its reasoning, if the template allows none in the content.
    key: str = ""

    @property
    def end(self) -> str:
        """All that stands between the reasoning and the answer."""
        return self.closing + self.before_answer

    @property
    def tokens(self) -> frozenset[str]:
        """The parts of the markers that a vocabulary may have as added tokens."""
        return frozenset(_TOKEN.findall(self.opening + self.end + self.after_answer))


_HERMES = CallFormat("<tool_call>", "</tool_call>")
_LLAMA = CallFormat("<|python_tag|>", may_be_bare=True, separator=";")
_PYTHONIC = CallFormat(
    "<|python_start|>", "<|python_end|>", "python", may_be_bare=True, is_list=True
)
_QWEN_XML = CallFormat("<tool_call>", "</tool_call>", "xml")
# Batch outputs record the first name of a format, so an alias comes after it.
CALL_FORMATS = MappingProxyType(
    {
        "hermes": _HERMES,
        "llama3_json": _LLAMA,
        "mistral": CallFormat(
            "[TOOL_CALLS]", before_id="[CALL_ID]", before_arguments="[ARGS]", needs_short_ids=True
        ),
        "functiongemma": CallFormat(
            "<start_function_call>", "<end_function_call>", "gemma", quote="<escape>"
        ),
        "gemma4": CallFormat("<|tool_call>", "<tool_call|>", "gemma", quote='<|"|>'),
        "granite": CallFormat(
            "<|tool_call|>", other_opening="<tool_call>", may_be_bare=True, is_list=True
        ),
        "granite4": _HERMES,
        "lfm2": CallFormat("<|tool_call_start|>", "<|tool_call_end|>", "python", is_list=True),
        "llama4_json": _LLAMA,
        "nemotron_json": CallFormat("<TOOLCALL>", "</TOOLCALL>", is_list=True),
        "olmo3": CallFormat("<function_calls>", "</function_calls>", "python"),
        "openai": CallFormat(syntax="harmony"),
        "phi4_mini_json": CallFormat("functools[", is_list=True),
        "pythonic": _PYTHONIC,
        "llama4_pythonic": _PYTHONIC,
        "qwen3_xml": _QWEN_XML,
        "qwen3_coder": _QWEN_XML,
    }
)
REASONING_FORMATS = MappingProxyType(
    {
        **dict.fromkeys(("deepseek_r1", "qwen3", "olmo3", "nemotron_v3"), ReasoningFormat()),
        **dict.fromkeys(("nano_v3", "super_v3"), ReasoningFormat()),  # NVIDIA's plugins
        "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
        "gemma4": ReasoningFormat("<|channel>thought", "<channel|>", key="reasoning"),
        "granite": ReasoningFormat("Here is my thought process:", "Here is my response:"),
        "openai_gptoss": ReasoningFormat(
            f"{CHANNEL}analysis{MESSAGE}",
            NEXT_MESSAGE,
            before_answer=f"{CHANNEL}final{MESSAGE}",
            key="thinking",
        ),
    }
)


@dataclass(frozen=True)
class OutputFormats:
    """What the parser looks for in a model's output."""

    calls: CallFormat | None = None
    reasoning: ReasoningFormat | None = None

    @property
    def markers(self) -> frozenset[str]:
        calls = self.calls.markers if self.calls else frozenset()
        return calls | self.reasoning.tokens if self.reasoning else calls
