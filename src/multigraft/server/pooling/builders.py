"""vLLM's responses to embeddings, classifications, scores, rerankings and `/pooling`."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, cast

from multigraft.api.outputs import Pooled, RequestOutput
from multigraft.api.pooling_params import PoolingParams
from multigraft.engine.engine import Engine
from multigraft.engine.inputs import Prompt, RawRequest
from multigraft.engine.pooling.scoring import Scoring
from multigraft.server.generation.builder import Object, ResponseBuilder
from multigraft.server.pooling.bodies import (
    EmbeddingBody,
    InputBody,
    RerankBody,
    ScoreBody,
    TaskBody,
)
from multigraft.server.pooling.encoding import VectorEncoding
from multigraft.server.settings import ServerSettings
from multigraft.utils.deferred import Deferred


class PoolingBuilder(ResponseBuilder):
    """A list with an item for each of the client's prompts."""

    params: PoolingParams
    writes_outputs: ClassVar[bool] = True  # whether the response has all that the engine gives

    @abstractmethod
    def item(self, index: int) -> Object: ...

    def whole(self) -> Object:
        items = ({"index": index} | self.item(index) for index in range(self.num_samples))
        usage = self._usage() | {"completion_tokens": 0, "prompt_tokens_details": None}
        return self._frame(object="list", created=self.created, data=items, usage=usage)

    def _frame(self, **fields: object) -> Object:
        return {"id": self.id, "model": self.model, "system_fingerprint": self.digest} | fields

    def _usage(self) -> Object:
        return dict.fromkeys(("prompt_tokens", "total_tokens"), self.num_prompt_tokens)


class InputBuilder(PoolingBuilder):
    """`/pooling`, and the base class of the routes that have a task of their own."""

    id_prefix = "pool-"
    task: ClassVar[str | None] = None

    def __init__(self, body: InputBody, model: str, settings: ServerSettings) -> None:
        super().__init__(body, model, body.take_prompts(settings))
        task = body.task if isinstance(body, TaskBody) else self.task
        self.params = body.params(task=task, prompt_name=body.prompt_name)
        self._encode = VectorEncoding()
        if isinstance(body, EmbeddingBody):
            is_base64 = body.encoding_format == "base64"
            self._encode = VectorEncoding(is_base64, body.embed_dtype, body.endianness)
        self._pooled: dict[int, Pooled] = {}

    def collect(self, prompt: int, delta: RequestOutput) -> None:
        if delta.pooled:
            self.begin(prompt, delta)
            self._encode.check(delta.pooled.data)
            self._pooled[prompt] = delta.pooled

    def item(self, index: int) -> Object:
        return self._shaped(self._pooled.pop(index), self.task)

    def _shaped(self, pooled: Pooled, task: str | None) -> Object:
        data = self._encode(pooled.data)
        if task == "embed":
            return {"object": "embedding", "embedding": data}
        if task == "classify":
            label = pooled.labels[pooled.data.argmax()] if pooled.labels else None
            return {"label": label, "probs": data, "num_classes": len(pooled.data)}
        return {"object": "pooling", "data": data}


class EmbeddingBuilder(InputBuilder):
    id_prefix, task = "embd-", "embed"


class ClassifyBuilder(InputBuilder):
    id_prefix, task = "classify-", "classify"


class InvocationBuilder(InputBuilder):
    def item(self, index: int) -> Object:
        pooled = self._pooled.pop(index)
        return self._shaped(pooled, None if self.params.task else pooled.task)


class ScoreBuilder(PoolingBuilder):
    id_prefix, writes_outputs = "score-", False

    def __init__(self, body: ScoreBody | RerankBody, model: str, settings: ServerSettings) -> None:
        self._pairs = body.pairs(settings)
        super().__init__(body, model, self._pairs)
        self.params = body.params()
        self._scoring: Scoring
        self._scores = [0.0] * len(self._pairs)

    def planned(self, engine: Engine, requests: list[RawRequest]) -> Deferred[list[RawRequest]]:
        self._scoring = yield from engine.scoring(requests)
        self.prompts: Sequence[Prompt] = [each.prompt for each in self._scoring.requests]
        return self._scoring.requests

    def collect(self, prompt: int, delta: RequestOutput) -> None:
        if delta.pooled:
            self.begin(prompt, delta)  # A text that is embedded once counts once, as on the bill.
            for pair, scored in self._scoring.add(prompt, delta):
                if scored.error:
                    raise scored.error
                self._scores[pair] = float(cast("Pooled", scored.pooled).data[0])

    def item(self, index: int) -> Object:
        return {"object": "score", "score": self._scores[index]}


class RerankBuilder(ScoreBuilder):
    id_prefix = "rerank-"
    body: RerankBody

    def item(self, index: int) -> Object:
        result: Object = {"index": index, "relevance_score": self._scores[index]}
        if self.body.return_documents is not False:
            result["document"] = {"text": self._pairs[index].document, "multi_modal": None}
        return result

    def whole(self) -> Object:
        ranked = sorted(range(self.num_samples), key=self._scores.__getitem__, reverse=True)
        results = map(self.item, ranked[: self.body.top_n or None])
        return self._frame(results=results, usage=self._usage())
