"""Turn any prompt of a pooling request into tokens, as sentence-transformers or vLLM would."""

from collections.abc import Sequence

from multigraft.engine.images.prompt_images import PromptImages
from multigraft.engine.inputs import Chat, Pair, RawRequest, Side
from multigraft.engine.pooling.pairs import Pairs
from multigraft.engine.pooling.rules import PoolingRules
from multigraft.engine.pooling.texts import Texts
from multigraft.engine.prompts import Encoded, given_tokens, read_prompt
from multigraft.utils import checks
from multigraft.utils.deferred import Deferred


class PoolingPrompts:
    """For the requests of one call that have the same adapters and options."""

    def __init__(self, rules: PoolingRules, texts: Texts) -> None:
        self.rules, self._texts = rules, texts
        self._pairs = Pairs(rules, texts)
        self._prompt_lengths: dict[str, int] = {}

    def encode(
        self, raw: RawRequest, images: PromptImages | None
    ) -> Deferred[tuple[Encoded, range]]:
        """The tokens, and the positions among them whose hidden states count."""
        encoded, num_prefixed = yield from self._encode(raw, images)
        name = "prompt" if encoded.text else "prompt_token_ids"
        size = self._texts.vocabulary.size
        tokens = self._texts.context.checked_tokens(name, encoded.tokens, size)
        return encoded._replace(tokens=tokens), self.rules.positions(tokens, num_prefixed)

    def _encode(
        self, raw: RawRequest, images: PromptImages | None
    ) -> Deferred[tuple[Encoded, int]]:
        texts, source, prompt = self._texts, raw.prompt, self.rules.prompt()
        if isinstance(source, Pair):
            return Encoded((yield from self._pairs.encode(source))), 0
        if isinstance(source, Chat):
            return Encoded((yield from texts.chat(texts.as_chat(source, prompt), images=images))), 0
        variables = {}
        if isinstance(source, Side):
            prompt, variables = self.rules.prompt(source.role), {"task": source.role}
            source = yield from texts.shortened(source.text, source.max_tokens)
        text, given, salt = read_prompt(source)
        if given is not None or text is None:
            tokens = given_tokens(raw, given)
            if images:
                may_cut = bool(texts.truncation.length)
                tokens = yield from images.expand_tokens(tokens, texts.context, may_cut)
            return Encoded(self._given(tokens), text, salt), 0
        if texts.is_templated:
            content = images.as_content(text) if images else text
            chat = Chat([{"role": "user", "content": content}], {"chat_template_kwargs": variables})
            tokens = yield from texts.chat(texts.as_chat(chat, prompt), images=images)
            return Encoded(tokens, text, salt), 0
        tokens = yield from texts.plain(prompt + text, images)
        return Encoded(tokens, text, salt), (yield from self._length(prompt))

    def _given(self, tokens: Sequence[int]) -> Sequence[int]:
        if self.rules.prompt_name is not None:
            raise checks.refuse("prompt_name", self.rules.prompt_name, "None, with token ids")
        frame = self._texts.vocabulary.tokenizer.frames[0].present_in(tokens)
        return self._texts.truncation.of_text(tokens, frame)

    def _length(self, prompt: str) -> Deferred[int]:
        """As sentence-transformers counts it: tokenized alone, less a closing special token."""
        if not prompt or self._texts.pooler.pools_prompt:
            return 0
        if prompt not in self._prompt_lengths:
            tokens = yield from self._texts.plain(prompt)
            is_closed = bool(tokens) and tokens[-1] in self._texts.vocabulary.tokenizer.special_ids
            self._prompt_lengths[prompt] = len(tokens) - is_closed
        return self._prompt_lengths[prompt]
