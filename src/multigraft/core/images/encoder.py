"""Gives running sequences their images' embeddings: shared, from the cache, or by encoding."""

import itertools
from collections.abc import Callable

import numpy as np

from multigraft.backends.interface import DeviceLostError
from multigraft.core.group import Call, SequenceGroup
from multigraft.core.images import queue
from multigraft.core.images.cache import CropKey, EmbeddingCache
from multigraft.core.images.config import ImageConfig
from multigraft.core.images.keys import tower_blend
from multigraft.core.images.sequence import ImageSequence
from multigraft.core.images.task import Crop, EncodeTask, EncodingFactories
from multigraft.errors import GenerationError, MultigraftError

End = Callable[[SequenceGroup, MultigraftError], None]  # ends a request, and so frees its crops


class EncoderScheduler:
    """A sequence holds its crops from its start until it has computed them, or leaves the batch."""

    def __init__(self, config: ImageConfig) -> None:
        self.config = config
        self.cache = EmbeddingCache(config.cache_bytes)
        self.holders: dict[ImageSequence, None] = {}
        self.tasks: dict[bytes, EncodeTask] = {}  # by `image_key`
        self.planned: dict[Crop, None] = {}  # that have pieces in this step
        self.num_queries = self.num_hits = self.num_encoded = 0  # of crops
        self._crops: dict[CropKey, Crop] = {}  # that are held
        self.queue = queue.TaskQueue()

    def hold(self, sequence: ImageSequence) -> None:
        """Take the crops that the sequence's prefix hit leaves."""
        for index in range(sequence.num_passed, len(sequence.spans)):
            crop = sequence.crops[index] = self._crop(sequence, index)
            crop.users[sequence] = self.holders[sequence] = None
        if sequence.first_missing is not None:
            self.queue.enqueue(sequence.group.call)

    def free(self, sequence: ImageSequence) -> None:
        self._release(sequence, len(sequence.spans))

    def release_computed(self) -> None:
        """A sample that has yet to start may need a crop again, if its hit ends inside that."""
        for sequence in [*self.holders]:
            if sequence.group not in sequence.group.call.waiting:
                self._release(sequence, sequence.num_passed)

    def open_tasks(self) -> list[EncodeTask]:
        """The tasks whose patches should now be read. `take_patches` gets the result of each."""
        return self.queue.fill(self.holders, self._first_unopened)

    def is_backed_up(self, call: Call) -> bool:
        """Whether more of a call's requests with images would only hold blocks while they wait."""
        if len(call.running) < queue.MAX_OPEN:
            return False
        sequence = call.running[-queue.MAX_OPEN]
        return isinstance(sequence, ImageSequence) and bool(self._first_unopened(sequence))

    def take_patches(
        self, task: EncodeTask, result: EncodingFactories | MultigraftError, end: End
    ) -> None:
        if not task.crops:  # Its requests have left.
            return
        task.cancel_read = None
        if isinstance(result, MultigraftError):
            _fail(task.users, result, end)
        else:
            task.factories = result

    def next_crop(self, sequence: ImageSequence) -> Crop | None:
        """The crop that gets a sequence's share of the step, if any can be encoded now."""
        if sequence.first_missing is None:
            return None
        call = sequence.group.call
        opened = self.queue.of(call.tenant)
        tasks = [task for task in opened if any(sequence in crop.users for crop in task.crops)]
        # Less urgent tasks may get no share of their own, so it helps them to finish and make room.
        tasks = tasks or [task for task in opened if task.call.priority > call.priority]
        crops = (crop for task in tasks if task.factories for crop in task.crops)
        return next((crop for crop in crops if crop.stage < len(self.config.stages)), None)

    def encode(self, end: End) -> None:
        """Run the planned pieces. A failure ends the requests that want the crop."""
        while self.planned:
            del self.planned[crop := next(iter(self.planned))]
            try:
                self._run(crop)
            except DeviceLostError:
                raise
            except Exception as error:
                _fail([*crop.users], encoding_failure(error), end)

    def _crop(self, sequence: ImageSequence, index: int) -> Crop:
        span, image_key = sequence.spans[index], sequence.image_keys[index]
        key, size = (image_key, span.crop), span.grid.size * self.config.patches_per_token
        cached = self.cache.get(key)
        self.num_queries += 1
        self.num_hits += cached is not None or key in self._crops
        if crop := self._crops.get(key):
            return crop
        crop = self._crops[key] = Crop(key, size, cached)
        if cached is None:
            group = sequence.group
            new = EncodeTask(span.image, tower_blend(group, span), group.call.tenant)
            task = self.tasks.setdefault(image_key, new)
            task.crops.append(crop)
            task.num_patches += size
        return crop

    def _first_unopened(self, sequence: ImageSequence) -> EncodeTask | None:
        crops = sequence.crops.values()
        tasks = (self.tasks[crop.key[0]] for crop in crops if crop.embeddings is None)
        return next((task for task in tasks if not task.is_open), None)

    def _release(self, sequence: ImageSequence, num_spans: int) -> None:
        passed = [*itertools.takewhile(lambda index: index < num_spans, sequence.crops)]
        released = [sequence.crops.pop(index) for index in passed]
        kept = {*sequence.crops.values()} if released else ()  # A prompt may repeat an image.
        for crop in dict.fromkeys(each for each in released if each not in kept):
            del crop.users[sequence]
            if not crop.users:
                del self._crops[crop.key]
                self.planned.pop(crop, None)
                if crop.embeddings is None:
                    self._leave_task(crop)
        if not sequence.crops:
            self.holders.pop(sequence, None)

    def _leave_task(self, crop: Crop) -> None:
        task, crop.encoding = self.tasks[crop.key[0]], None
        task.crops.remove(crop)
        if not task.crops:
            del self.tasks[crop.key[0]]
            self.queue.leave(task)
            if task.cancel_read:
                task.cancel_read()
            task.factories, task.cancel_read = (), None

    def _run(self, crop: Crop) -> None:
        image_key, index = crop.key
        encoding = crop.encoding = crop.encoding or self.tasks[image_key].factories[index]()
        pieces, crop.pieces = crop.pieces, []
        for stage, rows in pieces:
            encoding.run(stage, rows)
        if crop.stage < len(self.config.stages):
            return
        embeddings = np.array(encoding.result())  # A view would keep the encoding's memory.
        if not np.isfinite(embeddings).all():
            is_tuned = self.tasks[image_key].blend
            cause = "its adapter's weights or strength" if is_tuned else "its weights"
            raise GenerationError(f"the vision tower gave NaN or infinite values; check {cause}")
        self._leave_task(crop)
        crop.embeddings = embeddings
        self.cache.add(crop.key, embeddings)
        self.num_encoded += 1


def _fail(users: list[ImageSequence], error: MultigraftError, end: End) -> None:
    for user in users:
        end(user.group, type(error)(*error.args))


def encoding_failure(error: BaseException) -> MultigraftError:
    """A new error, since the frames of this one hold the patches."""
    if isinstance(error, MultigraftError):
        return type(error)(*error.args)
    return GenerationError(f"an image could not be encoded: {type(error).__name__}: {error}")
