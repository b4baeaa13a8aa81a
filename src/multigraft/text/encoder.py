"""The large part of a tokenizer, which all chat templates with the same vocabulary share."""

import hashlib
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any

from multigraft.model.library import import_transformers
from multigraft.text.added_tokens import without_post_processor
from multigraft.text.chat.turn_markers import TurnMarkers
from multigraft.text.token_bytes import TokenBytes

if TYPE_CHECKING:
    import tokenizers
    from transformers import TokenizersBackend

SPECIAL_TOKENS = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_MAX_MARKER_SETS = 32


class Encoder:
    def __init__(self, hf: "TokenizersBackend") -> None:
        # The Rust tokenizer is called directly: transformers reconfigures it on each call.
        self.hf, self.backend = hf, hf.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        # A tokenizer with no special tokens, so that each `Tokenizer` can give templates its own.
        self.plain_hf: Any = import_transformers().PreTrainedTokenizerBase()
        self.token_bytes = TokenBytes(self.backend)
        self.turn_markers = lru_cache(_MAX_MARKER_SETS)(partial(TurnMarkers, self.backend))
        self.copied_for: list[Any] = []  # weak references to tokenizers that hold a copy of `hf`

    def acts_as(self, other: "Encoder") -> bool:
        """Whether the two differ at most in settings that a `Tokenizer` holds itself."""
        mine, theirs = (
            (
                each.fingerprint,
                each.backend.encode_special_tokens,
                {k: v for k, v in each.hf.special_tokens_map.items() if k not in SPECIAL_TOKENS},
            )
            for each in (self, other)
        )
        return mine == theirs

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that encode and decode alike."""
        return hashlib.sha256(self.backend.to_str().encode()).hexdigest()

    @cached_property
    def vocabulary_fingerprint(self) -> str:
        """Blind to how words are split, which transformers 5 may change in a copy that it saves."""
        step = self.backend.pre_tokenizer
        splitting = step.__getstate__().decode() if step else "null"
        rest = self.backend.to_str().replace(f'"pre_tokenizer":{splitting}', "", 1)
        return hashlib.sha256(rest.encode()).hexdigest()

    @cached_property
    def size(self) -> int:
        """One more than the highest id."""
        return int(max(self.backend.get_vocab().values())) + 1

    @cached_property
    def max_token_chars(self) -> int:
        """The length of the longest token. Text that the tokenizer drops is not counted."""
        return max(map(len, self.backend.get_vocab()))

    @cached_property
    def without_post_processor(self) -> "tokenizers.Tokenizer":
        """A post-processor may move a token's offset past its leading space."""
        return without_post_processor(self.backend, {})
