"""Threads that turn images into patches, so that no step waits for that or for the tower's load."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from multigraft.backends.interface import DeviceLostError
from multigraft.core.images.encoder import encoding_failure
from multigraft.core.images.task import EncodeTask, EncodingFactories
from multigraft.engine.images.tower import LazyTower
from multigraft.errors import MultigraftError
from multigraft.utils.pool import WorkerPool
from multigraft.utils.tenant_threads import current_tenant

_MAX_THREADS, _MAX_THREADS_EACH = 4, 2

ReadResult = EncodingFactories | MultigraftError | DeviceLostError


class PatchReader:
    def __init__(
        self, tower: LazyTower, on_result: Callable[[EncodeTask, ReadResult], None]
    ) -> None:
        self._tower, self._on_result = tower, on_result
        self._pool = WorkerPool("multigraft-image", _MAX_THREADS, _MAX_THREADS_EACH)

    def start(self, task: EncodeTask) -> None:
        before = current_tenant.set(task.tenant)
        try:
            future: Future[None] = self._pool.submit(partial(self._read, task))
        except RuntimeError as error:  # No thread could start.
            self._on_result(task, encoding_failure(error))
        else:
            task.cancel_read = future.cancel
        finally:
            current_tenant.reset(before)

    def close(self) -> None:
        self._pool.close()

    def _read(self, task: EncodeTask) -> None:
        result: ReadResult
        try:
            result = self._tower.prepare(task.image, task.blend)
        except DeviceLostError as error:
            result = DeviceLostError(*error.args)
        except Exception as error:
            result = encoding_failure(error)
        self._on_result(task, result)
