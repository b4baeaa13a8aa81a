"""The routes that push, list and roll back versions. The middleware has checked the access."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response

from multigraft.errors import AdapterError, MultigraftError
from multigraft.lora.history.history import Change
from multigraft.lora.source.adapter_dir import AdapterDir
from multigraft.server.errors import Json
from multigraft.server.paths import hide_paths, spellings
from multigraft.server.rollouts.access import PUSH_PATH, ROLLBACK_PATH, VERSIONS_PATH
from multigraft.server.rollouts.uploads import Uploads
from multigraft.server.service import GenerationService
from multigraft.server.telemetry.record import Asked
from multigraft.utils.deferred import Deferred, arun

T = TypeVar("T")

_BINARY = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"file": {"type": "array", "items": _BINARY}}}
_PUSH_SCHEMA = {"requestBody": {"content": {"multipart/form-data": {"schema": _FORM}}}}


class RollbackBody(BaseModel):
    # If a misspelt digest were ignored, the name would go to another version than the one meant.
    model_config = ConfigDict(extra="forbid")

    lora_name: Annotated[str, Field(min_length=1, max_length=1024)]
    digest: Annotated[str, Field(pattern="^[0-9a-fA-F]{1,64}$")] | None = None


class Rollouts:
    def __init__(self, service: GenerationService, adapter_dir: AdapterDir) -> None:
        self._engine, self._models = service.engine, service.models
        self._settings, self._storage = service.settings, adapter_dir.storage
        self._uploads = Uploads(
            self._storage, self._models.base_names, self._settings.max_upload_bytes
        )

    def router(self) -> APIRouter:
        router = APIRouter()
        router.get(PUSH_PATH)(self.check_push)
        router.put(PUSH_PATH, openapi_extra=_PUSH_SCHEMA)(self.push)
        router.get(VERSIONS_PATH)(self.versions)
        router.post(ROLLBACK_PATH)(self.roll_back)
        return router

    async def check_push(
        self, lora_name: str, num_bytes: Annotated[int, Query(ge=0)] = 0
    ) -> Response:
        """Refuse as a push would, for a client that reads no response before it has sent all."""
        self._uploads.check(lora_name, num_bytes)
        model = self._engine.model
        return Json(
            {"vocab_size": model.spec.vocab_size, "eos_token_ids": sorted(model.eos_token_ids)}
        )

    async def push(self, lora_name: str, request: Request) -> Response:
        # Only an ingress sets this key, since no header reaches a scope.
        if upload_id := request.scope.get("upload_id"):
            return await arun(self._pushed(lora_name, upload_id))
        async with self._uploads.receive(request, lora_name) as upload_id:
            return await arun(self._pushed(lora_name, upload_id))

    async def versions(self, lora_name: str) -> Response:
        infos = await arun(self._as_public(self._engine.adapter_versions(lora_name), lora_name))
        return Json({"lora_name": lora_name, "versions": [info._asdict() for info in infos]})

    async def roll_back(self, body: RollbackBody, request: Request) -> Response:
        request.scope["asked"] = Asked(body.lora_name[:255])
        work = self._engine.roll_back_adapter(body.lora_name, body.digest)
        return self._response(body.lora_name, await arun(self._as_public(work, body.lora_name)))

    def _pushed(self, name: str, upload_id: str) -> Deferred[Response]:
        work = self._engine.push_adapter(name, upload_id, self._settings.max_adapter_versions)
        change = yield from self._as_public(work, name, upload_id)
        warnings = self._hidden(change.warnings, name, upload_id)
        public = [str(self._models.public(AdapterError(each), None)) for each in warnings]
        return self._response(name, change._replace(warnings=public))

    def _as_public(self, work: Deferred[T], name: str, upload_id: str = "") -> Deferred[T]:
        """The app's handler hides every other path in an error."""
        self._models.catch_up()
        try:
            return (yield from work)
        except MultigraftError as error:
            raise type(error)(*self._hidden([str(error)], name, upload_id)) from None

    def _hidden(self, messages: Iterable[str], name: str, upload_id: str) -> list[str]:
        shown = dict.fromkeys(spellings(str(self._settings.adapter_dir)), "ADAPTER_DIR")
        if not (messages := [*messages]) or not upload_id:
            return [hide_paths(message, shown, False) for message in messages]
        with suppress(MultigraftError):
            folder = self._storage.upload_folder(upload_id)
            shown |= {str(folder): name, str(folder.resolve()): name}
        return [hide_paths(each, shown, False).replace(upload_id, "...") for each in messages]

    def _response(self, name: str, change: Change) -> Response:
        fields: dict[str, Any] = {"lora_name": name, "model": f"{name}@{change.digest}"}
        return Json(fields | change._asdict())
