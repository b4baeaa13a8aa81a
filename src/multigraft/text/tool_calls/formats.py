"""How models write tool calls and reasoning, under the names of vLLM's parsers."""

import re
from dataclasses import dataclass
from types import MappingProxyType

_TOKEN = re.compile(r"<[^>]+>|\[[^\]]+\]")


@dataclass(frozen=True)
class CallFormat:
    """Markers around an object with a name and arguments, or around a list of such objects."""

    opening: str = ""
    closing: str = ""  # which the end of the text may stand in for
    may_be_bare: bool = False  # at the start of the answer, or after another call
    separator: str = ""
    # With these, a call may also be a name, perhaps an id, and then an object of arguments.
    before_id: str = ""
    before_arguments: str = ""
    needs_short_ids: bool = False  # in the history, or the model's template raises
    # The output is either calls or a JSON answer, which may quote a marker or name a tool. A bare
    # call is then an object that has "parameters".
    is_beside_json: bool = False


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str = "<think>"
    closing: str = "</think>"
    before_answer: str = ""  # which an answer without reasoning has too
    # The key of a message that holds its reasoning, if the template allows none in the content.
    key: str = ""

    @property
    def end(self) -> str:
        """All that stands between the reasoning and the answer."""
        return self.closing + self.before_answer

    @property
    def tokens(self) -> frozenset[str]:
        """The parts of the markers that a vocabulary may have as added tokens."""
        return frozenset(_TOKEN.findall(self.opening + self.end))


CALL_FORMATS = MappingProxyType(
    {
        "hermes": CallFormat("<tool_call>", "</tool_call>"),
        "llama3_json": CallFormat("<|python_tag|>", may_be_bare=True, separator=";"),
        "mistral": CallFormat(
            "[TOOL_CALLS]", before_id="[CALL_ID]", before_arguments="[ARGS]", needs_short_ids=True
        ),
    }
)
REASONING_FORMATS = MappingProxyType(
    {
        "deepseek_r1": ReasoningFormat(),
        "qwen3": ReasoningFormat(),
        "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
        "gemma4": ReasoningFormat("<|channel>thought", "<channel|>", key="reasoning"),
        "openai_gptoss": ReasoningFormat(
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant",
            before_answer="<|channel|>final<|message|>",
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
        values = vars(self.calls).values() if self.calls else ()
        calls = frozenset(value for value in values if value and isinstance(value, str))
        return calls | self.reasoning.tokens if self.reasoning else calls
