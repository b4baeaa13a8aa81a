"""The routes that give vectors and scores, on the same way through the service as generation."""

from collections.abc import Callable

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from multigraft.errors import InvalidRequestError
from multigraft.server.generation.response import accept, labelled
from multigraft.server.http.body_limits import BodyRoute
from multigraft.server.pooling import bodies, builders, paths
from multigraft.server.service import GenerationService

_BUILDERS: dict[type[bodies.PoolingBody], Callable[..., builders.PoolingBuilder]] = {
    bodies.InputBody: builders.ClassifyBuilder,
    bodies.EmbeddingBody: builders.EmbeddingBuilder,
    bodies.TaskBody: builders.InputBuilder,
    bodies.InvocationBody: builders.InvocationBuilder,
    bodies.ScoreBody: builders.ScoreBuilder,
    bodies.RerankBody: builders.RerankBuilder,
}
_LANGCHAIN_FIELDS = {"model", "input", "encoding_format", "dimensions", "user"}


def pooling_response(
    service: GenerationService, body: bodies.PoolingBody, request: Request
) -> Response:
    accept(service, body, request)
    if isinstance(body, bodies.EmbeddingBody) and _may_be_tiktokens(body, request):
        raise InvalidRequestError(
            "input holds token ids that may be tiktoken's, which are not this model's. Give "
            "LangChain's OpenAIEmbeddings check_embedding_ctx_length=False, so that it sends "
            'text. For ids from this model\'s tokenizer, pass encoding_format="float"'
        )
    model = body.model or service.models.base_names[0]
    return labelled(service, _BUILDERS[type(body)](body, model, service.settings), request.scope)


def pooling_routes(service: GenerationService) -> APIRouter:
    router = APIRouter(route_class=BodyRoute)

    @router.post(paths.EMBEDDINGS_PATH)
    async def embeddings(body: bodies.EmbeddingBody, request: Request) -> Response:
        return pooling_response(service, body, request)

    @router.post(paths.CLASSIFY_PATH)
    async def classify(body: bodies.InputBody, request: Request) -> Response:
        return pooling_response(service, body, request)

    @router.post(paths.POOLING_PATH)
    async def pooling(body: bodies.TaskBody, request: Request) -> Response:
        return pooling_response(service, body, request)

    async def score(body: bodies.ScoreBody, request: Request) -> Response:
        return pooling_response(service, body, request)

    async def rerank(body: bodies.RerankBody, request: Request) -> Response:
        return pooling_response(service, body, request)

    for path in paths.SCORE_PATHS:
        router.post(path)(score)
    for path in paths.RERANK_PATHS:
        router.post(path)(rerank)
    return router


def _may_be_tiktokens(body: bodies.EmbeddingBody, request: Request) -> bool:
    """LangChain sends lists of tiktoken's ids through OpenAI's client, with no header of its own.

    Nothing in the ids shows whose they are, so every request that has that form is refused.
    """
    return (
        "OpenAI/Python" in request.headers.get("user-agent", "")
        and isinstance(body.input, list)
        and any(isinstance(each, list) for each in body.input[:1])
        and body.encoding_format == "base64"
        and body.model_fields_set <= _LANGCHAIN_FIELDS
    )
