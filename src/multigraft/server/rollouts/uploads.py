"""Receives pushes into the adapter dir, within bounds on their size, idle time and number."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from multigraft.errors import AdapterError, OverloadedError
from multigraft.lora.history.history import require_pushable
from multigraft.lora.history.storage import VersionStorage
from multigraft.server.rollouts.form import FormWriter, boundary_of

MAX_UPLOADS = 8
MAX_IDLE_SECONDS = 60.0
_CLIENT_LEFT = 499  # for the log

T = TypeVar("T")


class Uploads:
    """Use it from one event loop only."""

    def __init__(self, storage: VersionStorage, base_names: Sequence[str], max_bytes: int) -> None:
        self._storage, self._base_names, self._max_bytes = storage, base_names, max_bytes
        self._num_open = 0

    def check(self, name: str, num_bytes: int) -> None:
        if name in self._base_names:
            raise AdapterError(f"{name!r} names the base model; choose another name")
        require_pushable(name)
        self._check_size(num_bytes)

    @asynccontextmanager
    async def receive(self, request: Request, name: str) -> AsyncIterator[str]:
        """Give the id of the shared upload, which is deleted unless a push has taken it."""
        self.check(name, int(request.headers.get("content-length", "").lstrip("0") or 0))
        boundary = boundary_of(request.headers.get("content-type"))
        if self._num_open >= MAX_UPLOADS:
            raise OverloadedError(f"{MAX_UPLOADS} pushes are under way; try again")
        # On one thread the deletion follows the last write, even if this task is cancelled.
        thread, files = ThreadPoolExecutor(1, "multigraft-upload"), ExitStack()

        async def on_thread(work: Callable[..., T], *arguments: Any) -> T:
            return await asyncio.shield(asyncio.wrap_future(thread.submit(work, *arguments)))

        self._num_open += 1
        try:
            upload = await on_thread(lambda: files.enter_context(self._storage.upload()))
            form = FormWriter(boundary, upload.folder)
            files.callback(form.abandon)
            async for chunk in self._chunks(request):
                await on_thread(form.write, chunk)  # Meanwhile uvicorn stops reading.
            await on_thread(form.finish)
            await on_thread(self._storage.share, upload)
            yield upload.id
        finally:
            try:
                await on_thread(files.close)
            finally:
                self._num_open -= 1
                thread.shutdown(wait=False)

    async def _chunks(self, request: Request) -> AsyncIterator[bytes]:
        request.scope["is_upload"] = True  # The connection then lets it take any time in all.
        chunks, size = request.stream(), 0
        try:
            while chunk := await asyncio.wait_for(anext(chunks, b""), MAX_IDLE_SECONDS):
                self._check_size(size := size + len(chunk))
                yield chunk
        except TimeoutError:
            raise HTTPException(408, f"the upload stalled for {MAX_IDLE_SECONDS:g} s") from None
        except ClientDisconnect:
            request.scope["failure"] = _CLIENT_LEFT
            raise AdapterError("the client left before its upload had ended") from None

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > self._max_bytes:
            raise HTTPException(
                413,
                f"the upload is over the limit of {self._max_bytes:,} bytes; "
                "raise the server's --max-upload-bytes",
            )
