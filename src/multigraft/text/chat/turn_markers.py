"""Keeps a message from opening or closing a turn: a template's turn markers in it stay text."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Self

from multigraft.errors import InvalidRequestError
from multigraft.text.added_tokens import without_post_processor
from multigraft.text.chat.inputs import ChatInputs, Render, map_strings, new_nonce
from multigraft.text.chat.parts import PART_BREAK, map_parts
from multigraft.text.tool_calls.formats import CALL_FORMATS, REASONING_FORMATS

if TYPE_CHECKING:
    import tokenizers

_TURNS = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
# These markers stand within a turn, and clients write them in their messages on purpose.
_WITHIN_TURNS = frozenset().union(
    *(CALL_FORMATS[name].markers for name in ("hermes", "llama3_json", "mistral")),
    *(each.tokens for each in REASONING_FORMATS.values() if not each.key),
)
# Tokenizers also add words and runs of spaces, which have no other spelling.
_MARKUP = re.compile(r"\w[^\w\s]|[^\w\s]\s*\w")


class QuotingPrompt(str):
    """A prompt in which some turn markers are text. Each of those lies across two `segments`."""

    segments: Sequence[str]
    markers: "TurnMarkers"

    def __new__(cls, segments: Sequence[str], markers: "TurnMarkers") -> Self:
        prompt = super().__new__(cls, "".join(segments))
        prompt.segments, prompt.markers = segments, markers
        return prompt


def segments_of(prompt: str) -> Sequence[str]:
    """A marker is a token only if it lies within one of these."""
    return prompt.segments if isinstance(prompt, QuotingPrompt) else [prompt]


def find_markers(
    added: Mapping[str, tuple[int, bool]], source: str, render: Render
) -> tuple[frozenset[str], frozenset[str]]:
    """The added tokens that a template writes, and those among them that frame a turn.

    `source` is the template, with the special tokens that it names by variable.
    """
    frames = ""
    for messages in (_TURNS, _TURNS[1:]):  # Some templates refuse a system message.
        with suppress(InvalidRequestError):
            frames += render(ChatInputs(messages))
    names = frozenset(
        name
        for name, (_, is_special) in added.items()
        if len(name) > 1 and (name in frames or name in source)
        if is_special or _MARKUP.search(name)
    )
    return names, frozenset(name for name in names if added[name][1] or name in frames)


class TurnMarkers:
    """Quotes the markers that `find_markers` gave. Templates with the same markers share one."""

    def __init__(
        self, backend: "tokenizers.Tokenizer", names: frozenset[str], turns: frozenset[str]
    ) -> None:
        self._backend, self.names, self.turns = backend, names, turns
        # Some clients wrap a result in Qwen's <tool_response> themselves, as a user's message.
        self._in_results, self._in_others = _any_of(names), _any_of(turns - _WITHIN_TURNS)

    def quoting_prompt(self, render: Render, inputs: ChatInputs) -> QuotingPrompt | None:
        """The prompt for these inputs, unless they hold no marker."""
        nonce, num_quoted = new_nonce(), 0

        def quote(value: object, markers: re.Pattern[str]) -> object:
            def break_markers(text: str) -> str:
                nonlocal num_quoted
                text, count = markers.subn(lambda found: found[0][0] + nonce + found[0][1:], text)
                num_quoted += count + (has_parts := PART_BREAK in text)
                return map_parts(text, break_after) if has_parts else text

            return map_strings(value, break_markers)

        def break_after(part: str) -> str:
            """A template that trims parts and joins them could put a marker together."""
            end = len(part.rstrip())
            return part[:end] + nonce + part[end:] if end else part

        messages = [
            quote(message, self._in_results if message["role"] == "tool" else self._in_others)
            for message in inputs.messages
        ]
        others = (quote(each, self._in_others) for each in (inputs.tools, inputs.documents))
        quoted = ChatInputs._make([messages, *others])
        return QuotingPrompt(render(quoted).split(nonce), self) if num_quoted else None

    def encode(self, segments: Iterable[str], add_special_tokens: bool) -> list[int]:
        """A tokenizer that knows the markers only under secret names reads their own as text."""
        tokenizer, aliases, ids = self._renamed
        text = "".join(self._in_results.sub(lambda m: aliases[m[0]], each) for each in segments)
        [encoding] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        tokens: list[int] = []
        for token, is_added in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
            tokens += [token] if is_added else ids.get(token, [token])
        return tokens

    @cached_property
    def _renamed(self) -> tuple["tokenizers.Tokenizer", Mapping[str, str], Mapping[int, list[int]]]:
        backend, nonce = self._backend, new_nonce()
        aliases = {name: f"<{nonce}.{number}>" for number, name in enumerate(sorted(self.names))}
        tokenizer = without_post_processor(backend, aliases)
        tokenizer.post_processor = backend.post_processor
        renamed = {t.content: index for index, t in tokenizer.get_added_tokens_decoder().items()}
        ids = {
            renamed[aliases.get(token.content, token.content)]: [index]
            for index, token in backend.get_added_tokens_decoder().items()
        }
        # A Unigram model finds a marker in plain text too, so there it is spelled out.
        model = backend.model
        for name in self.names:
            if (index := model.token_to_id(name)) is not None:
                ids[index] = [piece.id for character in name for piece in model.tokenize(character)]
        return tokenizer, aliases, ids


def _any_of(names: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")
