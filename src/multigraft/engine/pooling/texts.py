"""Tokenize the texts of a pooling request, and cut them where the files or the request say so."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from multigraft.engine.context import Context
from multigraft.engine.images.prompt_images import PromptImages
from multigraft.engine.inputs import Chat, TokenizeOptions
from multigraft.engine.pooling.rules import PoolingRules
from multigraft.engine.tokenizer_pool import TokenizerPool
from multigraft.text.chat.turn_markers import QuotingPrompt
from multigraft.text.truncation import Frame, Truncation
from multigraft.text.vocabulary import Vocabulary
from multigraft.utils import checks
from multigraft.utils.deferred import Deferred

_RENDER_OPTIONS = "add_generation_prompt", "continue_final_message", "chat_template"
_PROBES = "0", "1 2 3 4"  # They differ at both ends, so all that they share is a template's.


class Texts:
    """For the requests of one call that have the same adapters and options."""

    def __init__(
        self,
        rules: PoolingRules,
        vocabulary: Vocabulary,
        options: TokenizeOptions,
        context: Context,
        pool: TokenizerPool,
    ) -> None:
        self.pooler, self.vocabulary, self.context = rules.pooler, vocabulary, context
        self._tokenizer, self._pool = vocabulary.tokenizer, pool
        self._special = options.add_special_tokens
        length = rules.truncate_to if options.truncate_to is None else options.truncate_to
        if length is None:
            length = self.pooler.max_seq_length
        elif length < 0:
            length = min(self.pooler.max_seq_length or context.length, context.length)
        keeps_start = options.keeps_start
        if keeps_start is None:
            keeps_start = self._tokenizer.config()["truncation_side"] == "right"
        self.truncation = Truncation(length or None, keeps_start)
        self.is_templated = self.pooler.chat_template_kwargs is not None

    def as_chat(self, chat: Chat, prompt: str, uses_files: bool = True) -> Chat:
        """With the template's arguments from the files, and `prompt` as a system message."""
        saved = json.loads((uses_files and self.pooler.chat_template_kwargs) or "{}")
        options: dict[str, Any] = {"add_generation_prompt": False}
        options |= {name: saved.pop(name) for name in _RENDER_OPTIONS if name in saved}
        options |= {name: value for name, value in chat.options.items() if value is not None}
        given = options.get("chat_template_kwargs", {})
        if not isinstance(given, Mapping):
            raise checks.refuse("chat_template_kwargs", given, "a dict")
        opening = [{"role": "system", "content": prompt}] if prompt else []
        return replace(
            chat,
            messages=[*opening, *chat.messages],
            options={**options, "chat_template_kwargs": {**saved, **given}},
        )

    def adds_special_tokens(self, default: bool) -> bool:
        return default if self._special is None else self._special

    def encode(
        self, text: str, adds: bool, images: PromptImages | None = None
    ) -> Deferred[list[int]]:
        if images:
            text = yield from images.expand_text(text, self.context, bool(self.truncation.length))
        if self.truncation.length is None:
            self.context.check_text(text, self._tokenizer)
        before, after, _ = self._tokenizer.frames[0] if adds else Frame()
        return (
            yield from self._pool.run(
                text, lambda: [*before, *self._tokenizer.encode(self._cased(text), False), *after]
            )
        )

    def plain(self, text: str, images: PromptImages | None = None) -> Deferred[Sequence[int]]:
        adds = self.adds_special_tokens(True)
        tokens = yield from self.encode(text, adds, images)
        return self.truncation.of_text(tokens, self._tokenizer.frames[0] if adds else Frame())

    def chat(
        self,
        chat: Chat,
        adds: bool = False,
        keeps_opening: bool = False,
        images: PromptImages | None = None,
    ) -> Deferred[Sequence[int]]:
        """What the template writes after the last message survives a cut.

        With `keeps_opening`, so does all before that message's text.
        """
        adds = self.adds_special_tokens(adds)
        chat = images.in_chat(chat) if images else chat
        tokens = yield from self.encode(chat.render(self.vocabulary), adds, images)
        if not self.truncation.cuts(len(tokens)):
            return tokens
        *earlier, last = chat.messages
        probed = []
        for text in _PROBES:
            probe = replace(chat, messages=[*earlier, {**last, "content": text}])
            probed.append((yield from self.encode(probe.render(self.vocabulary), adds)))
        frame = Frame.common(*probed)
        if not keeps_opening:
            frame = frame._replace(before=self._tokenizer.frames[0].present_in(tokens).before)
        return self.truncation.of_text(tokens, frame)

    def shortened(self, text: str, max_tokens: int) -> Deferred[str]:
        """The text of the first `max_tokens`, or all of it for 0."""

        def work() -> str:
            count = len(self._tokenizer.encode(text, False))
            if count <= max_tokens:
                return text
            return text[: self._tokenizer.offsets(text, count)[max_tokens]]

        return (yield from self._pool.run(text, work)) if max_tokens else text

    def _cased(self, text: str) -> str:
        """sentence-transformers lowers one letter at a time, and leaves special tokens alone."""
        if not self.pooler.do_lower_case:
            return text
        added = self._tokenizer.token_bytes.added
        kept = [name for name, (_, special) in added.items() if special and name != name.lower()]
        pattern = re.compile(f"({'|'.join(map(re.escape, kept)) or '(?!)'})")

        def lower(part: str) -> str:
            pieces = pattern.split(part)
            pieces[::2] = [each.replace("Σ", "Σ".lower()).lower() for each in pieces[::2]]
            return "".join(pieces)

        if isinstance(text, QuotingPrompt):
            return QuotingPrompt([*map(lower, text.segments)], text.markers)
        return lower(text)
