"""Turns a `RawRequest` into a `ProcessedRequest`, on the caller's side of the engine loop."""

import json
import random
from collections.abc import Sequence
from dataclasses import replace

from multigraft.api.engine_config import EngineConfig
from multigraft.api.lora_request import AdapterChoice
from multigraft.api.pooling_params import PoolingParams
from multigraft.api.sampling_params import SamplingParams
from multigraft.backends.interface import Sampling
from multigraft.core.request import Request, SamplingRules, Tenant
from multigraft.engine.context import Context
from multigraft.engine.images.finder import ImageFinder
from multigraft.engine.images.prompt_images import PromptImages
from multigraft.engine.inputs import (
    MAX_LOGPROB_ENTRIES,
    Chat,
    Pair,
    ProcessedRequest,
    RawRequest,
    Side,
)
from multigraft.engine.pooling.prompts import PoolingPrompts
from multigraft.engine.pooling.rules import (
    compile_pooling,
    require_generation,
    require_scores,
    served_by,
)
from multigraft.engine.pooling.texts import Texts
from multigraft.engine.prompts import adds_special_tokens, encode_for_generation
from multigraft.engine.sampling_rules import compile_rules
from multigraft.engine.shared_work import SharedWork
from multigraft.engine.tokenizer_pool import TokenizerPool
from multigraft.errors import AdapterError, InvalidRequestError
from multigraft.lora.blend import Blend, ResolvedAdapters, activations
from multigraft.lora.registry import AdapterRegistry
from multigraft.model.model import Model
from multigraft.text.detokenizer import TextRules
from multigraft.text.grammar.compiler import GrammarCompiler
from multigraft.text.grammar.matcher import GrammarConstraint
from multigraft.text.thinking import closing_phrase
from multigraft.text.tokenizer import Tokenizer
from multigraft.text.vocabulary import Vocabularies, Vocabulary
from multigraft.utils import checks
from multigraft.utils.deferred import Deferred

_NO_TEXT = SamplingParams(detokenize=False)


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
        max_rows: int,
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
        self._images = ImageFinder(config, model, self._tokenizers, max_rows)

    def process(
        self, raw: RawRequest, shared: SharedWork, holds: bool
    ) -> Deferred[ProcessedRequest]:
        """Resolve the adapters, compile the parameters, render the prompt and tokenize it."""
        # The keys are identities, since a blend and parameters cannot be hashed.
        blend, vocabulary = raw.resolved or (
            yield from shared.once((id(raw.adapter), holds), self.resolve(raw.adapter, holds))
        )
        if isinstance(raw.params, PoolingParams):
            return (yield from self._process_pooling(raw, raw.params, blend, vocabulary, shared))
        require_generation(blend, self._model)
        if isinstance(raw.prompt, Chat) and isinstance(own := raw.prompt.template(vocabulary), str):
            vocabulary = self._vocabularies.under_template(vocabulary, own)
        params, rules, text_rules = yield from shared.once(
            (id(raw.params), vocabulary, raw.markers), self._compile(raw, vocabulary)
        )
        context = Context(self._max_model_len, has_output=True)
        images = yield from self._images.find(raw, blend, vocabulary.tokenizer, shared)
        tokens, text, salt = yield from encode_for_generation(
            raw, vocabulary, context, self._tokenizers, images
        )
        salt = shared.digest(salt or raw.tokenize.cache_salt)
        request = self._request(raw, tokens, params, rules, blend, salt)
        if raw.targets:
            checks.integer("the number of targets", len(raw.targets), 1, len(tokens))
            targets = context.checked_tokens("targets", raw.targets, vocabulary.size)
            scoring = shared.cached(
                ("targets", id(rules)), lambda: replace(rules, num_prompt_logprobs=0)
            )
            request = replace(request, rules=scoring, targets=targets, max_tokens=0)
        processed = ProcessedRequest(
            raw, request, params, vocabulary.tokenizer, text, tokens, text_rules
        )
        return _with_images(processed, images)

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
        blend, vocabulary = yield from self.resolve(adapter)
        raw = RawRequest("", prompt, None, adapter, tenant=tenant)
        images = yield from self._images.find(raw, blend, vocabulary.tokenizer, SharedWork())
        if images and isinstance(prompt, Chat):
            prompt = images.in_chat(prompt)
        text = prompt.render(vocabulary) if isinstance(prompt, Chat) else prompt
        if images:
            text = yield from images.expand_text(text, None, may_cut=False)
        adds, tokenizer = adds_special_tokens(prompt, add_special_tokens), vocabulary.tokenizer
        return (
            yield from self._tokenizers.run(text, lambda: tokenizer.encode(text, adds))
        ), tokenizer

    def default_params(self) -> SamplingParams:
        return SamplingParams(**self._defaults)

    def close(self) -> None:
        self._grammars.close()
        self._tokenizers.close()
        self._images.close()

    def _process_pooling(
        self,
        raw: RawRequest,
        params: PoolingParams,
        blend: Blend,
        vocabulary: Vocabulary,
        shared: SharedWork,
    ) -> Deferred[ProcessedRequest]:
        is_pair, is_side = isinstance(raw.prompt, Pair), isinstance(raw.prompt, Side)

        def compiled() -> tuple[PoolingPrompts, SamplingRules]:
            served = served_by(blend, self._model)
            rules = compile_pooling(params.checked_copy(), served, self._model, is_pair)
            if is_pair or is_side:
                require_scores(rules, served, reads_pairs=is_pair)
            context = Context(self._max_model_len, has_output=False)
            texts = Texts(rules, vocabulary, raw.tokenize, context, self._tokenizers)
            unused = SamplingRules(sampling=Sampling(), vocab_size=vocabulary.size)
            return PoolingPrompts(rules, texts), unused

        key = id(params), id(blend), raw.tokenize, is_pair, is_side
        prompts, rules = shared.cached(key, compiled)
        images = yield from self._images.find(raw, blend, vocabulary.tokenizer, shared)
        (tokens, text, salt), wanted = yield from prompts.encode(raw, images)
        salt = shared.digest(salt or raw.tokenize.cache_salt)
        request = replace(
            self._request(raw, tokens, _NO_TEXT, rules, blend, salt),
            prompt=tokens if wanted.stop == len(tokens) else tokens[: wanted.stop],
            max_tokens=0,
            first_hidden=wanted.start,
            hidden_seconds=prompts.rules.row_seconds,
        )
        processed = ProcessedRequest(
            raw, request, _NO_TEXT, vocabulary.tokenizer, text, tokens, None, prompts.rules
        )
        return _with_images(processed, images)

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
            is_transient=raw.is_transient,
            cache_salt=salt,
            tenant=raw.tenant,
            priority=priority,
        )


def _with_images(processed: ProcessedRequest, images: PromptImages | None) -> ProcessedRequest:
    if not images:
        return processed
    spans, length = images.spans(processed.prompt_token_ids), len(processed.request.prompt)
    if spans[-1].stop > length:
        raise InvalidRequestError(
            f"this pooling reads only the prompt's first {length:,} token(s), so it would not see "
            "a whole image; pool the last token or the mean"
        )
    return replace(
        processed, request=replace(processed.request, images=spans), pictures=images.pictures
    )
