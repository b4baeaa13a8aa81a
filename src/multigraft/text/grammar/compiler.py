"""Compile structured outputs into grammars, and keep the latest."""

import json
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from multigraft.api.structured_outputs import StructuredOutputsParams
from multigraft.errors import InvalidRequestError
from multigraft.text.grammar.checker import GrammarChecker
from multigraft.text.grammar.grammar import Grammar
from multigraft.text.vocabulary import Vocabulary
from multigraft.utils.deferred import Deferred, wait
from multigraft.utils.fork import after_fork
from multigraft.utils.pool import WorkerPool
from multigraft.utils.tenant_threads import current_tenant

MAX_CONSTRAINT_BYTES = 1 << 20
MAX_GRAMMARS, MAX_TABLES = 128, 8  # kept; a table of tokens takes tens of megabytes


@dataclass
class _Cached:
    value: Any = None


class GrammarCompiler:
    """Safe from any thread. New grammars take turns, and hold up no request that needs none."""

    def __init__(self) -> None:
        self._pool = WorkerPool("multigraft-grammar", 1)
        self._reset()
        after_fork(self._reset)

    def compile(self, params: StructuredOutputsParams, vocabulary: Vocabulary) -> Deferred[Grammar]:
        field = f"structured_outputs.{params.kind}"
        # Tenants share no grammar, as its speed and its lexer's errors would show what others send.
        key = (text := _as_json(params, field)), _table_key(vocabulary), current_tenant.get()
        if (grammar := self._known(key)) is None:
            work = partial(self._compile, key, text, vocabulary)
            grammar = yield from wait(self._pool.submit(work, key))
        if isinstance(grammar, str):
            raise InvalidRequestError(f"{field} cannot be used: {grammar}")
        if grammar.wants_spare:
            built = self._pool.submit(grammar.build_spare, grammar)
            if grammar.is_spoiled:
                yield from wait(built)
        return grammar

    def close(self) -> None:
        self._pool.close()
        self._reset()

    def _reset(self) -> None:
        self._checker = GrammarChecker()
        self._grammars = lru_cache(MAX_GRAMMARS)(lambda _: _Cached())
        self._tables = lru_cache(MAX_TABLES)(lambda _: _Cached())

    def _known(self, key: Hashable) -> Grammar | str | None:
        """A grammar, or the reason why there can be none."""
        found: Grammar | str | None = self._grammars(key).value
        return found

    def _compile(self, key: Hashable, text: str, vocabulary: Vocabulary) -> Grammar | str:
        # Most programs never need llguidance.
        from multigraft.text.grammar.library import make_matcher, make_tokenizer

        if (result := self._known(key)) is None:
            if (table := self._tables(_table_key(vocabulary))).value is None:
                token_bytes = vocabulary.tokenizer.token_bytes
                tokens = token_bytes.texts(vocabulary.size), token_bytes.added
                table.value = make_tokenizer(*tokens), tokens
            tokenizer, tokens = table.value
            try:
                lark = self._checker.translate(text, tokens)
                result = Grammar(tokenizer, partial(make_matcher, tokenizer, lark))
            except InvalidRequestError as error:
                result = str(error)
            self._grammars(key).value = result
        return result


def _as_json(params: StructuredOutputsParams, field: str) -> str:
    try:
        text = json.dumps(vars(params), ensure_ascii=False, allow_nan=False)
        size = len(text.encode())
    except RecursionError:
        raise InvalidRequestError(f"{field} is nested too deeply; flatten it") from None
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"{field} cannot be written as JSON in UTF-8: {error}") from None
    if size > MAX_CONSTRAINT_BYTES:
        raise InvalidRequestError(
            f"{field} has {size:,} bytes, and the limit is {MAX_CONSTRAINT_BYTES:,}; shorten it"
        )
    return text


def _table_key(vocabulary: Vocabulary) -> Hashable:
    return vocabulary.tokenizer.fingerprint, vocabulary.size
