"""`/v1/completions`"""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from multigraft.api.logprobs import Logprobs, PackedLogprobs, packed
from multigraft.api.outputs import CompletionOutput, RequestOutput
from multigraft.api.sampling_params import SamplingParams
from multigraft.engine.engine import Engine
from multigraft.engine.inputs import MAX_LOGPROB_ENTRIES, ProcessedRequest
from multigraft.errors import InvalidRequestError
from multigraft.server.generation.builder import Object
from multigraft.server.generation.pieces import lazy_list
from multigraft.server.openai.bodies import (
    MAX_CHOICES,
    MAX_PROMPTS,
    CompletionBody,
    compact,
    listed_prompts,
)
from multigraft.server.openai.choices import NO_PROMPT_FIELDS, ChoicesBuilder, finite
from multigraft.server.openai.flags import ChatOptions
from multigraft.server.openai.offsets import Offsets, PlacedToken
from multigraft.text.detokenizer import decoded_offsets
from multigraft.text.tokenizer import Tokenizer
from multigraft.text.vocabulary import Vocabulary


class CompletionBuilder(ChoicesBuilder):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    body: CompletionBody

    def __init__(
        self, body: CompletionBody, model: str, engine: Engine, served: ChatOptions
    ) -> None:
        prompts = listed_prompts(body.prompt)
        if len(prompts) > MAX_PROMPTS or len(prompts) * (body.n or 1) > MAX_CHOICES:
            raise InvalidRequestError(
                f"prompt holds {len(prompts):,} prompts with n={body.n or 1}; a request may have "
                f"{MAX_PROMPTS:,} prompts and {MAX_CHOICES:,} choices"
            )
        super().__init__(body, model, [*map(compact, prompts)], served)
        body.prompt = ""  # Its lists take ten times the memory of the arrays.
        self._engine = engine
        self._wants_no_tokens = body.max_tokens == 0 and not body.max_completion_tokens
        self.bill.has_output = not self._wants_no_tokens
        self._firsts: dict[str, RequestOutput] = {}  # Only the first delta scores the prompt.
        self._offsets: dict[int, Offsets] = {}
        self._prompt_offsets: dict[str, Sequence[int]] = {}

    def checked_params(self, vocabulary: Vocabulary) -> SamplingParams:
        body = self.body
        scores_prompt = body.echo and body.prompt_logprobs is None
        params = body.params(
            self._engine.model.generation_defaults,
            max_tokens=1 if self._wants_no_tokens else body.max_tokens,
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if scores_prompt else body.prompt_logprobs,
        )
        if (size := self._size(params)) > MAX_LOGPROB_ENTRIES:
            raise InvalidRequestError(
                f"logprobs, prompt_logprobs and echo ask for up to {size:,} values, and a request "
                f"may have {MAX_LOGPROB_ENTRIES:,}; lower them, n or max_tokens, or split prompt"
            )
        return params

    def prepare(self, processed: ProcessedRequest) -> None:
        if self.body.echo and self.body.logprobs is not None:
            tokenizer, tokens = processed.tokenizer, processed.prompt_token_ids
            text = self._prompt_text(processed.text)
            self._prompt_offsets[processed.raw.request_id] = array(
                "i",
                decoded_offsets(tokenizer, tokens)
                if text is None
                else tokenizer.offsets(text, len(tokens)),
            )

    def counted(self, sample: CompletionOutput) -> CompletionOutput:
        if not self._wants_no_tokens:
            return sample
        nothing: list[Logprobs] | None = None if sample.logprobs is None else []
        return CompletionOutput(sample.index, logprobs=nothing, finish_reason="length")

    def choice(
        self, index: int, output: RequestOutput, sample: CompletionOutput, is_first: bool
    ) -> Object:
        output = self._first(output)
        prompt = index // self.params.n
        tokenizer, echoes = self.tokenizers[prompt], is_first and self.body.echo
        echo = self._echo(tokenizer, output) if echoes else ""
        logprobs = None
        if sample.logprobs is not None:
            offsets = self._offsets.setdefault(index, Offsets(len(echo)))
            new = map(PlacedToken, sample.token_ids, packed(sample.logprobs), sample.text_offsets)
            tokens = offsets.advance(sample.text, [*new], sample.finished())
            if sample.finished():
                del self._offsets[index]
            logprobs = self._logprobs(tokenizer, output if echoes else None, tokens)
        choice = {
            "index": index,
            "text": echo + sample.text,
            "logprobs": logprobs,
            "finish_reason": sample.finish_reason,
            "stop_reason": sample.stop_reason,
            "token_ids": sample.token_ids if self.body.return_token_ids else None,
        }
        return choice | (self.prompt_fields(prompt, output) if is_first else NO_PROMPT_FIELDS)

    def _first(self, output: RequestOutput) -> RequestOutput:
        if output.request_id not in self._firsts:
            self._firsts[output.request_id] = replace(output, outputs=[])
        return self._firsts[output.request_id]

    def _size(self, params: SamplingParams) -> int:
        """Bound the logprobs and echoed tokens of all prompts, counting a character as a token."""
        context = self._engine.max_model_len
        prompts: Any = self.prompts
        is_returned = bool(self.body.echo or self.body.return_token_ids)
        per_input = is_returned if params.prompt_logprobs is None else params.prompt_logprobs + 1
        per_output = 0 if params.logprobs is None else params.logprobs + 1
        num_inputs = sum(min(len(prompt), context) for prompt in prompts)
        num_outputs = len(prompts) * min(params.max_tokens or context, context)
        return params.n * (num_inputs * per_input + num_outputs * per_output)

    def _prompt_text(self, text: str | None) -> str | None:
        """Return the prompt as the client sent it, unless it may have been truncated."""
        return text if self.body.truncate_prompt_tokens is None else None

    def _echo(self, tokenizer: Tokenizer, output: RequestOutput) -> str:
        text = self._prompt_text(output.prompt)
        return tokenizer.decode([*output.prompt_token_ids]) if text is None else text

    def _logprobs(
        self, tokenizer: Tokenizer, echoed: RequestOutput | None, tokens: Sequence[PlacedToken]
    ) -> Object:
        offsets = self._prompt_offsets[echoed.request_id] if echoed else ()

        def placed() -> Iterator[tuple[int, PackedLogprobs | None, int]]:
            if not echoed:
                return iter(tokens)
            positions = packed(echoed.prompt_logprobs or [])
            return chain(zip(echoed.prompt_token_ids, positions, offsets, strict=True), tokens)

        count = len(tokens) + (len(echoed.prompt_token_ids) if echoed else 0)
        width = max(self.params.logprobs or 0, self.params.prompt_logprobs or 0) + 1
        names = (self.token_name(tokenizer, token) for token, _, _ in placed())
        values = (None if each is None else finite(each.value) for _, each, _ in placed())
        tops = (None if each is None else self._top(tokenizer, each) for _, each, _ in placed())
        return {
            "tokens": lazy_list(names, count),
            "token_logprobs": lazy_list(values, count),
            "top_logprobs": lazy_list(tops, count * width),
            "text_offset": lazy_list((offset for _, _, offset in placed()), count),
        }

    def _top(self, tokenizer: Tokenizer, position: PackedLogprobs) -> dict[str, float]:
        """The position's own token comes first, as in vLLM.

        Of tokens with the same text, keep the likeliest, which harnesses compare with.
        """
        top: dict[str, float] = {}
        for token, (value, _) in position.scores().items():
            name = self.token_name(tokenizer, token)
            top[name] = max(finite(value), top.get(name, -math.inf))
        return top
