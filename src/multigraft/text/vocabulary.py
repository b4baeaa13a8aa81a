"""The tokens that a request reads and writes: the base's, or those that its adapter brings."""

import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary, WeakValueDictionary

from multigraft.core.adapter import AdapterRef, TextFiles
from multigraft.errors import AdapterError, ModelError
from multigraft.model.model import Model
from multigraft.text.chat.turn_end import turn_end
from multigraft.text.tokenizer import Tokenizer
from multigraft.text.tokenizer_files.adapter import (
    VOCABULARY_FILES,
    AdapterText,
    load_adapter_tokenizer,
    split_files,
)
from multigraft.utils.fork import after_fork

MAX_TOKENIZERS = 16  # with vocabularies other than the base's, at tens of megabytes each
_PADDINGS = tuple(2**power for power in range(3, 13))  # the usual `pad_to_multiple_of`
_GEMMA3_SIZES = 262144, 262208  # in a GGUF file, which drops the padding, and in the release


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    size: int  # of the embeddings and the head, which need not be the tokenizer's
    end_tokens: frozenset[int]
    has_own_template: bool = False  # one that differs from the base's
    has_own_vocabulary: bool = False  # in a file of the adapter's, which may equal the base's
    lacks_tokens_of: str | None = None  # an adapter that adds tokens which the tokenizer lacks

    def require_text(self) -> None:
        """Raise if an answer's text could silently lack some of its tokens."""
        if adapter := self.lacks_tokens_of:
            raise AdapterError(
                f"{adapter} adds tokens beyond the tokenizer's {self.tokenizer.size:,}, "
                "so they have no text; add the tokenizer.json and tokenizer_config.json that it "
                "was trained with (tokenizer.save_pretrained), or pass tokenizer to load_adapter"
            )

    @property
    def meaning(self) -> object:
        """Equal for two vocabularies that act alike, however their files were written."""
        tokenizer = self.tokenizer
        template = repr(tokenizer.chat_template)
        return tokenizer.vocabulary_fingerprint, template, self.size, self.end_tokens


class _SharedTokenizer:
    """The tokenizer of all adapters with the same tokenizer files, whatever their templates."""

    def __init__(self) -> None:
        self.tokenizer: Tokenizer | None = None  # None until it is loaded, and once it is evicted
        self.vocabularies = WeakKeyDictionary[TextFiles, Vocabulary]()
        self.last_used = 0.0


class Vocabularies:
    """Safe from any thread. What is loaded for an adapter's version is freed with that version."""

    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        size = model.spec.vocab_size
        ends = _below(size, [*model.eos_token_ids, tokenizer.eos_token_id])
        self.base = Vocabulary(tokenizer, size, ends | _below(size, turn_end(tokenizer, ends)))
        self._by_version = WeakKeyDictionary[TextFiles, _SharedTokenizer]()
        self._by_files = WeakValueDictionary[str, _SharedTokenizer]()
        self._reset_locks()
        after_fork(self._reset_locks)

    def of(self, ref: AdapterRef) -> Vocabulary:
        own, size = self.base, ref.vocab_size or self.base.size
        if ref.text:
            try:
                own = self._known(ref.text) or self._load(ref.text)
            except ModelError as error:
                raise AdapterError(f"{ref.source}: {error}") from error
        ends = _below(size, own.end_tokens | ref.end_tokens)
        adapter = ref.source if self._lacks_tokens(own, ref) else None
        return replace(own, size=size, end_tokens=ends, lacks_tokens_of=adapter)

    def close(self) -> None:
        with self._lock:
            self._by_version.clear()
            self._by_files.clear()
        self.base.tokenizer.close()

    def under_template(self, vocabulary: Vocabulary, template: str) -> Vocabulary:
        """A chat with a template other than the tokenizer's also ends as that one's turns do."""
        tokenizer = vocabulary.tokenizer
        if (facts := tokenizer.template_facts(template)).end_tokens is None:
            own = _below(2**31, [tokenizer.eos_token_id])
            facts.end_tokens = turn_end(tokenizer, own, template)
        ends = vocabulary.end_tokens | _below(vocabulary.size, facts.end_tokens)
        return replace(vocabulary, end_tokens=ends)

    def _reset_locks(self) -> None:
        self._lock = threading.Lock()  # guards the tables, and is never held during a load
        self._load_locks = WeakValueDictionary[str, threading.Lock]()

    def _load_lock(self, digest: str) -> "threading.Lock":
        """Requests that arrive together load the same files once, and wait for no other files."""
        with self._lock:
            return self._load_locks.setdefault(digest, threading.Lock())

    def _known(self, text: TextFiles) -> Vocabulary | None:
        if shared := self._by_version.get(text):
            shared.last_used = time.monotonic()
            return shared.vocabularies.get(text)
        return None

    def _load(self, text: TextFiles) -> Vocabulary:
        files = text.read()  # with no lock, since another adapter's copy may be on a sound disk
        with self._load_lock(text.digest):
            if known := self._known(text):
                return known
            parts = split_files(files, self.base.tokenizer)
            shared, tokenizer = self._shared_tokenizer(parts)
            vocabulary = _vocabulary(self.base, tokenizer, parts)
            with self._lock:
                self._by_version[text] = shared
                if shared.tokenizer is tokenizer:
                    shared.vocabularies[text] = vocabulary
            return vocabulary

    def _shared_tokenizer(self, parts: AdapterText) -> tuple[_SharedTokenizer, Tokenizer]:
        digest, files, base = parts.tokenizer_digest(), parts.tokenizer_files, self.base.tokenizer
        with self._load_lock(digest):
            with self._lock:
                shared = self._by_files.setdefault(digest, _SharedTokenizer())
            if not (tokenizer := shared.tokenizer):
                tokenizer = load_adapter_tokenizer(files, base) if files else base
            with self._lock:
                is_new = shared.tokenizer is None
                shared.tokenizer, shared.last_used = tokenizer, time.monotonic()
                if is_new and not tokenizer.is_base_vocabulary:
                    self._evict()
        return shared, tokenizer

    def _evict(self) -> None:
        loaded = [
            each
            for each in self._by_files.values()
            if each.tokenizer and not each.tokenizer.is_base_vocabulary
        ]
        for each in sorted(loaded, key=lambda each: each.last_used)[:-MAX_TOKENIZERS]:
            each.tokenizer, each.vocabularies = None, WeakKeyDictionary()

    def _lacks_tokens(self, own: Vocabulary, ref: AdapterRef) -> bool:
        """Rows beyond the tokenizer's are harmless where they only pad the embeddings."""
        is_resized = ref.vocab_size not in (0, self.base.size)
        if not is_resized and ref.last_trained_token < 0:
            return False
        if own.tokenizer.size > self.base.tokenizer.size:
            return False  # The adapter brought its new tokens.
        known, size = own.tokenizer.size, ref.vocab_size
        if own.has_own_vocabulary:
            is_padded = size % _PADDINGS[0] == 0
        else:
            is_padded = any(size == known + -known % multiple for multiple in _PADDINGS)
            is_padded |= (self.base.size, size) == _GEMMA3_SIZES
        return known <= ref.last_trained_token or (is_resized and known < size and not is_padded)


def blended_vocabulary(by_adapter: Mapping[str, Vocabulary], base: Vocabulary) -> Vocabulary:
    """At most one vocabulary among them may differ from the base's, and that one applies."""
    if len(by_adapter) <= 1:
        return next(iter(by_adapter.values()), base)
    adapter = next(filter(None, (each.lacks_tokens_of for each in by_adapter.values())), None)
    found = {name: each for name, each in by_adapter.items() if each.meaning != base.meaning}
    if len({each.meaning for each in found.values()}) > 1:
        raise AdapterError(
            f"{' and '.join(found)} cannot be blended: each brings another tokenizer, "
            "chat template or end token; use them one at a time"
        )
    # A copy of the base's tokenizer may split words otherwise, and its adapter was trained so.
    rules = {each.tokenizer.fingerprint: each for each in by_adapter.values()}
    rules.pop(base.tokenizer.fingerprint, None)
    # It may also close a text with a token that only pooling reads.
    framed = [
        each for each in by_adapter.values() if each.tokenizer.frames != base.tokenizer.frames
    ]
    usual = framed[0] if framed and not rules else base
    chosen = next(iter(found.values()), rules.popitem()[1] if len(rules) == 1 else usual)
    return replace(chosen, lacks_tokens_of=adapter)


def _vocabulary(base: Vocabulary, shared: Tokenizer, parts: AdapterText) -> Vocabulary:
    tokenizer = shared.with_template(parts.chat_template)
    # The base's end tokens hold as they do under PEFT, unless their ids now mean something else.
    kept = [t for t in base.end_tokens if tokenizer.token_name(t) == base.tokenizer.token_name(t)]
    ends = _below(2**31, [*parts.end_tokens, *kept, tokenizer.eos_token_id])
    return Vocabulary(
        tokenizer,
        base.size,
        ends | turn_end(tokenizer, ends),
        has_own_template=tokenizer.chat_template != base.tokenizer.chat_template,
        has_own_vocabulary=not VOCABULARY_FILES.isdisjoint(parts.tokenizer_files),
    )


def _below(size: int, tokens: Iterable[int | None]) -> frozenset[int]:
    return frozenset(token for token in tokens if token is not None and 0 <= token < size)
