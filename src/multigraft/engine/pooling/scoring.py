"""Scores for pairs of texts: a classifier reads each pair, and embeddings give their cosine."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from multigraft.api.lora_request import AdapterChoice
from multigraft.api.outputs import Pooled, RequestOutput
from multigraft.api.pooling_params import PoolingParams
from multigraft.engine.inputs import Pair, RawRequest, Side
from multigraft.engine.output_queue import IndexedOutput
from multigraft.engine.shared_work import SharedWork
from multigraft.errors import InvalidRequestError, OverloadedError
from multigraft.lora.blend import ResolvedAdapters
from multigraft.model.pooling.pooler import Pooler
from multigraft.utils import checks
from multigraft.utils.deferred import Deferred


def pairs(queries: object, documents: object, **options: Any) -> list[Pair]:
    """One query with each document, or each query with its own. `options` are a `Pair`'s."""
    for name in options.keys() & {"max_tokens_per_query", "max_tokens_per_doc"}:
        options[name] = checks.integer(name, options[name] or 0, 0)
    firsts, seconds = _texts("queries", queries), _texts("documents", documents)
    if len(firsts) == 1:
        firsts *= len(seconds)
    if len(firsts) != len(seconds):
        raise InvalidRequestError(
            f"there are {len(firsts):,} queries for {len(seconds):,} documents; "
            "give one query, or one for each document"
        )
    return [Pair(*texts, **options) for texts in zip(firsts, seconds, strict=True)]


def _texts(name: str, given: object) -> list[str]:
    listed = checks.items(name, given) if checks.is_collection(given) else [given]
    texts: list[Any] = [
        each["prompt"] if isinstance(each, dict) and each.keys() == {"prompt"} else each
        for each in listed
    ]
    if not texts or not all(isinstance(each, str) for each in texts):
        raise checks.refuse(name, given, "a string, or a list of at least one string")
    return texts


class Scoring:
    """Give `requests` to the engine, and each of their outputs to `add`."""

    def __init__(self) -> None:
        self.requests: list[RawRequest] = []
        self._pairs: list[tuple[str, list[int]]] = []  # each one's id, and its requests
        self._readers: list[list[int]] = []  # for each request, the pairs that need it
        self._num_read: Counter[int] = Counter()
        self._embedded: dict[Hashable, int] = {}
        self._outputs: dict[int, RequestOutput] = {}

    def plan(
        self,
        requests: Sequence[RawRequest],
        resolve: Callable[[AdapterChoice], Deferred[ResolvedAdapters]],
        pooler: Callable[[ResolvedAdapters], Pooler],
    ) -> Deferred[None]:
        shared = SharedWork()
        for index, raw in enumerate(requests):
            try:
                found = raw.resolved or (
                    yield from shared.once(id(raw.adapter), resolve(raw.adapter))
                )
                embeds = pooler(found).kind == "embed" and isinstance(raw.params, PoolingParams)
            except (InvalidRequestError, OverloadedError):
                parts = [self._new(index, raw)]  # It fails again, as a request of its own.
            else:
                raw = replace(raw, resolved=found)
                parts = self._sides(index, raw) if embeds else [self._new(index, raw)]
            self._pairs.append((raw.request_id, parts))
            for part in set(parts):
                self._readers[part].append(index)
        self._embedded.clear()

    def add(self, index: int, output: RequestOutput) -> Iterator[IndexedOutput]:
        """The pairs that this output completes, by index: one value each, or an error."""
        self._outputs[index] = output
        for pair in self._readers[index]:
            request_id, parts = self._pairs[pair]
            if all(part in self._outputs for part in parts):
                outputs = [self._outputs[part] for part in parts]
                yield pair, replace(_scored(outputs), request_id=request_id)
                for part in set(parts):
                    self._release(part)

    def _release(self, part: int) -> None:
        """A vector is dropped after its last pair, so that memory follows the scores alone."""
        self._num_read[part] += 1
        if self._num_read[part] == len(self._readers[part]):
            del self._outputs[part]

    def _new(self, index: int, raw: RawRequest) -> int:
        self.requests.append(replace(raw, place=f"the pair at index {index}"))
        self._readers.append([])
        return len(self.requests) - 1

    def _sides(self, index: int, raw: RawRequest) -> list[int]:
        pair, parts = cast("Pair", raw.prompt), []
        if pair.chat_template is not None or pair.chat_template_kwargs:
            return [self._new(index, raw)]  # Only a classifier takes these, so it is refused.
        query = Side(pair.query, "query", pair.max_tokens_per_query)
        for side in query, Side(pair.document, "document", pair.max_tokens_per_doc):
            key = side, id(raw.adapter), id(raw.params), raw.tokenize
            if key not in self._embedded:
                self._embedded[key] = self._new(index, replace(raw, prompt=side))
            parts.append(self._embedded[key])
        return parts


def _scored(outputs: Sequence[RequestOutput]) -> RequestOutput:
    vectors = [each.pooled.data for each in outputs if each.pooled]
    if len(outputs) == 1 or len(vectors) < 2:
        return next((each for each in outputs if not each.pooled), outputs[0])
    query, document = outputs
    if query.adapter_digest != document.adapter_digest:
        problem = "the adapter was rewritten between a query and its document; try again"
        return replace(document, pooled=None, error=OverloadedError(problem))
    first, second = (vector.astype(np.float64) for vector in vectors)
    norms = np.sqrt(np.square(first).sum() * np.square(second).sum())
    cosine = (first * second).sum(keepdims=True) / max(norms, 1e-12)
    return replace(
        document,
        prompt=None,
        prompt_token_ids=query.prompt_token_ids + document.prompt_token_ids,
        num_cached_tokens=query.num_cached_tokens + document.num_cached_tokens,
        pooled=Pooled("score", cosine.astype(np.float32), ()),
    )
