"""Turns a `RawRequest` into a `ProcessedRequest`, on the caller's side of the engine loop."""

import hashlib
import json
import random
from array import array
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from multigraft.api.engine_config import EngineConfig
from multigraft.api.lora_request import AdapterChoice
from multigraft.api.pooling_params import PoolingParams
from multigraft.api.sampling_params import SamplingParams
from multigraft.backends.interface import Sampling
from multigraft.core.request import Request, SamplingRules, Tenant
from multigraft.engine.inputs import MAX_LOGPROB_ENTRIES, Chat, ProcessedRequest, RawRequest
from multigraft.engine.pooling.rules import compile_pooling, served_by
from multigraft.engine.sampling_rules import compile_rules
from multigraft.engine.tokenizer_pool import TokenizerPool
from multigraft.errors import AdapterError, InvalidRequestError, OverloadedError
from multigraft.lora.blend import Blend, ResolvedAdapters, activations
from multigraft.lora.registry import AdapterRegistry
from multigraft.model.load import Model
from multigraft.text.detokenizer import TextRules
from multigraft.text.grammar.compiler import GrammarCompiler
from multigraft.text.grammar.matcher import GrammarConstraint
from multigraft.text.thinking import closing_phrase
from multigraft.text.tokenizer import Tokenizer
from multigraft.text.vocabulary import Vocabularies, Vocabulary
from multigraft.utils import checks
from multigraft.utils.deferred import Deferred

T = TypeVar("T")

_NO_TEXT = SamplingParams(detokenize=False)


class SharedWork:
    """Requests of one call that have the same adapter or parameters are checked once for them."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}
        self._digests: dict[str, str] = {}

    def digest(self, salt: str | None) -> str | None:
        """A cache salt may have megabytes, and the scheduler hashes it for every sample."""
        if not salt:
            return None
        if salt not in self._digests:
            self._digests[salt] = hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()
        return self._digests[salt]

    def once(self, key: Hashable, work: Deferred[T]) -> Deferred[T]:
        if key not in self._results:
            try:
                self._results[key] = yield from work
            except (InvalidRequestError, OverloadedError) as error:
                self._results[key] = error
        result: T | Exception = self._results[key]
        if isinstance(result, Exception):
            raise result.with_traceback(None)
        return result


class InputProcessor:
    """Safe from any thread."""

    def __init__(
        self,
        config: EngineConfig,
        model: Model,
        vocabularies: Vocabularies,
        registry: AdapterRegistry,
        max_model_len: int,
        max_adapter_values: int,
    ) -> None:
        self.config, self._vocabularies, self._registry = config, vocabularies, registry
        self._model, self._max_model_len = model, max_model_len
        self._defaults = model.generation_defaults
        # As in vLLM, this default is also a limit on every request.
        is_limited = config.generation_overrides.get("max_new_tokens") is not None
        self._max_tokens = self._defaults["max_tokens"] if is_limited else max_model_len
        self._closing_phrase = closing_phrase(json.loads(config.reasoning_config or "{}"))
        self._max_adapter_values = max_adapter_values
        self._seeds = random.SystemRandom() if config.seed is None else random.Random(config.seed)
        self._grammars, self._tokenizers = GrammarCompiler(), TokenizerPool()

    def process(
        self, raw: RawRequest, shared: SharedWork, holds: bool
    ) -> Deferred[ProcessedRequest]:
        """Resolve the adapters, compile the parameters, render the prompt and tokenize it."""
        # The keys are identities, since a blend and parameters cannot be hashed.
        blend, vocabulary = raw.resolved or (
            yield from shared.once((id(raw.adapter), holds), self.resolve(raw.adapter, holds))
        )
        if isinstance(raw.prompt, Chat) and isinstance(own := raw.prompt.template(vocabulary), str):
            vocabulary = self._vocabularies.under_template(vocabulary, own)
        served = served_by(blend, self._model)
        if isinstance(raw.params, PoolingParams):
            pooling = compile_pooling(raw.params.checked_copy(), served, self._model)
            params, text_rules = _NO_TEXT, None
            rules = SamplingRules(sampling=Sampling(), vocab_size=vocabulary.size)
        elif not served.pooler.generates:
            raise served.refuse("generate")
        else:
            pooling = None
            params, rules, text_rules = yield from shared.once(
                (id(raw.params), vocabulary, raw.markers), self._compile(raw, vocabulary)
            )
        text, given, salt = self._read_prompt(raw.prompt, vocabulary)
        to_encode, limit = text if text and given is None else "", self._max_model_len
        is_long = len(to_encode) > limit and not raw.tokenize.truncate_to
        if is_long and len(to_encode) > limit * vocabulary.tokenizer.max_token_chars:
            raise self._too_long(f"{len(to_encode):,} characters")
        tokens = yield from self._tokenizers.run(
            to_encode, lambda: self._tokens(raw, text, given, vocabulary)
        )
        salt = shared.digest(salt or raw.tokenize.cache_salt)
        request = self._request(raw, tokens, params, rules, blend, salt)
        if pooling:
            wanted = pooling.positions(tokens, 0)
            request = replace(
                request, prompt=tokens[: wanted.stop], max_tokens=0, first_hidden=wanted.start
            )
        plain = text and str(text)  # A chat's text may be of a subclass that only tokenizers need.
        return ProcessedRequest(
            raw, request, params, vocabulary.tokenizer, plain, tokens, text_rules, pooling
        )

    def resolve(self, choice: AdapterChoice, holds: bool = False) -> Deferred[ResolvedAdapters]:
        """Refuse adapters that would not fit even in an empty engine."""
        resolved = yield from self._registry.resolve(choice, holds)
        refs = [ref for ref, _ in resolved.blend]
        names = " and ".join(sorted(ref.source for ref in refs))
        if (num_values := sum(ref.num_values for ref in refs)) > self._max_adapter_values:
            raise AdapterError(
                f"{names}: {num_values:,} weights do not fit adapter_memory_bytes, which has room "
                f"for {self._max_adapter_values:,}; raise it"
            )
        for option in ("max_loras", "max_cpu_loras"):
            if (limit := getattr(self.config, option)) and len(refs) > limit:
                raise AdapterError(f"{names}: a blend of {len(refs)} exceeds {option}={limit}")
        return resolved

    def tokenize(
        self,
        prompt: str | Chat,
        adapter: AdapterChoice,
        add_special_tokens: bool | None,
        tenant: Tenant,
    ) -> Deferred[tuple[list[int], Tokenizer]]:
        """A prompt's tokens, whether or not they fit the context."""
        _, vocabulary = yield from self.resolve(adapter)
        text = prompt.render(vocabulary) if isinstance(prompt, Chat) else prompt
        adds, tokenizer = _adds_special_tokens(prompt, add_special_tokens), vocabulary.tokenizer
        return (
            yield from self._tokenizers.run(text, lambda: tokenizer.encode(text, adds))
        ), tokenizer

    def default_params(self) -> SamplingParams:
        return SamplingParams(**self._defaults)

    def close(self) -> None:
        self._grammars.close()
        self._tokenizers.close()

    def _compile(
        self, raw: RawRequest, vocabulary: Vocabulary
    ) -> Deferred[tuple[SamplingParams, SamplingRules, TextRules | None]]:
        if raw.params is not None and not isinstance(raw.params, SamplingParams):
            raise checks.refuse("sampling_params", raw.params, "a SamplingParams or None")
        params = raw.params.checked_copy() if raw.params else self.default_params()
        if params.detokenize:
            vocabulary.require_text()
        rules = compile_rules(params, vocabulary, self.config.max_logprobs, self._closing_phrase)
        if params.constraint:
            grammar = yield from self._grammars.compile(params.constraint, vocabulary)
            rules = replace(rules, constraint=GrammarConstraint(grammar, rules))
        text_rules = TextRules(
            vocabulary.tokenizer,
            skip_special_tokens=params.skip_special_tokens,
            stop=params.stop or (),
            include_stop=params.include_stop_str_in_output,
            markers=raw.markers,
        )
        return params, rules, text_rules if params.detokenize else None

    def _request(
        self,
        raw: RawRequest,
        tokens: Sequence[int],
        params: SamplingParams,
        rules: SamplingRules,
        blend: Blend,
        salt: str | None,
    ) -> Request:
        if not tokens:
            raise InvalidRequestError("the prompt is empty; it needs at least one token")
        room = self._max_model_len - len(tokens)
        max_tokens = min(params.max_tokens or room, room, self._max_tokens)
        num_entries = len(tokens) * (rules.num_prompt_logprobs + 1)
        num_entries += params.n * max_tokens * (rules.num_logprobs + 1)
        if num_entries > MAX_LOGPROB_ENTRIES:
            raise InvalidRequestError(
                f"logprobs and prompt_logprobs ask for up to {num_entries:,} values, and a request "
                f"may have {MAX_LOGPROB_ENTRIES:,}; lower them, n or max_tokens"
            )
        has_priority = self.config.scheduling_policy == "priority"
        priority = checks.integer("priority", raw.priority, -(2**63)) if has_priority else 0
        return Request(
            prompt=tokens,
            rules=rules,
            max_tokens=max_tokens,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed % 2**64,
            adapters=blend,
            activations=activations(blend, tokens),
            cache_salt=salt,
            tenant=raw.tenant,
            priority=priority,
        )

    def _read_prompt(
        self, prompt: object, vocabulary: Vocabulary
    ) -> tuple[str | None, object, str | None]:
        """The prompt's text, the tokens that came with it, and its cache salt."""
        if isinstance(prompt, Chat):
            return prompt.render(vocabulary), None, None
        if isinstance(prompt, str | list | tuple | array):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        if not isinstance(prompt, Mapping) or not prompt.keys() & {"prompt", "prompt_token_ids"}:
            raise checks.refuse(
                "prompt", prompt, "a string, or a dict with prompt or prompt_token_ids"
            )
        for key in prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
            if prompt[key] is not None:
                raise checks.refuse(
                    "a key of the prompt", key, "prompt, prompt_token_ids or cache_salt"
                )
        text, tokens, salt = map(prompt.get, ("prompt", "prompt_token_ids", "cache_salt"))
        if not isinstance(salt, str | None):
            raise checks.refuse("cache_salt", salt, "a string")
        if not isinstance(text, str) and (text is not None or tokens is None):
            raise checks.refuse("prompt", text, "a string")
        return text, tokens, salt

    def _tokens(
        self, raw: RawRequest, text: str | None, given: object, vocabulary: Vocabulary
    ) -> Sequence[int]:
        limit, (special, truncate_to, _, keeps_start) = self._max_model_len, raw.tokenize
        name = "prompt" if given is None else "prompt_token_ids"
        if given is None and text is not None:
            given = vocabulary.tokenizer.encode(text, _adds_special_tokens(raw.prompt, special))
        tokens = given if raw.is_compact and isinstance(given, array) else checks.items(name, given)
        most = limit if isinstance(raw.params, PoolingParams) else limit - 1
        if truncate_to:
            count = most if truncate_to < 0 else truncate_to
            tokens = tokens[:count] if keeps_start else tokens[-count:]
        if len(tokens) > most:
            raise self._too_long(f"{len(tokens):,} tokens")
        if isinstance(tokens, array) and _are_below(tokens, vocabulary.size):
            return tokens
        return array("i", checks.token_ids(name, tokens, vocabulary.size))

    def _too_long(self, size: str) -> InvalidRequestError:
        """Clients such as LiteLLM know this error by its first words, which are OpenAI's."""
        return InvalidRequestError(
            f"This model's maximum context length is {self._max_model_len:,} tokens "
            f"(max_model_len), with at least one for the output, and the prompt has {size}; "
            "shorten it"
        )


def _are_below(tokens: "array[int]", size: int) -> bool:
    """Read as unsigned, a negative id is too large."""
    return bool(np.frombuffer(tokens, np.uint32).max(initial=0) < size)


def _adds_special_tokens(prompt: object, wanted: bool | None) -> bool:
    """By default not to a chat, whose template has written them."""
    return not isinstance(prompt, Chat) if wanted is None else wanted
