"""The images of a seed: who sends them, the threads that read them, and what must add up."""

from collections import Counter, defaultdict
from concurrent.futures import Future
from dataclasses import replace
from unittest.mock import patch

from multigraft.core.images import config as image_config
from multigraft.core.images import queue
from multigraft.core.images.config import ImageConfig, StageCost
from multigraft.engine.images import reader
from multigraft.errors import GenerationError
from tests.simulation.model import IMAGE, IMAGE_INPUT
from tests.simulation.tower import Tower, with_placeholders
from tests.simulation.traffic import MAX_LENGTH

# The grids of each picture's crops. Some have the same, so that only their content differs.
_PICTURES = [(2, 2)], [(2, 2)], [(1, 2), (1, 2)], [(1, 2), (1, 2)], [(3, 1)], [(1, 1)]


def with_images(rng, setup):
    cost = rng.choice([0.05, 0.05, 0.3, 1])
    images = ImageConfig(
        image_token=IMAGE,
        input_token=IMAGE_INPUT,
        is_bidirectional=rng.random() < 0.6,
        has_mrope=rng.random() < 0.5,
        patches_per_token=rng.choice([1, 2]),
        stages=(StageCost(cost / 4), StageCost(cost / 2, cost / 8)),
        cache_bytes=rng.choice([0, 16, 24, 1000]),
    )
    config = replace(setup.config, images=images)
    if config.max_rows >= 8 and rng.random() < 0.7:  # Few rows make spans pass the budget.
        config = replace(config, max_rows=4)
    return replace(setup, config=config, num_ticks=min(setup.num_ticks, 20))


class Images:
    """It is also the pool of threads. A read ends when the simulation says so."""

    def __init__(self, world, patches):
        self._world, self._rng, self._seen = world, world.rng, world.seen
        self._config = world.setup.config
        self._tower = Tower(self._config.images, self._maybe_fail)
        self.tower, self.reads = self._tower.lazy, {}
        self._reading, self._sent, self._owners = None, defaultdict(list), {}
        self._most = self._rng.choice([1, 2, 16])
        for module, name, value in [
            (reader, "WorkerPool", lambda *_: self),
            (queue, "OPEN_FOR_A_CALL", min(self._most, 2)),
            (queue, "OPEN_FOR_CALLS", min(self._most, 4)),
            (queue, "MAX_OPEN", self._most),
            (image_config, "_GEMM_ROWS", 2),
        ]:
            patches.enter_context(patch.object(module, name, value))

    def add_to(self, processed):
        """Requests often differ only in their pictures, or in the question that follows."""
        rng, request = self._rng, processed.request
        if rng.random() < 0.2:
            return processed
        if (sent := self._sent[request.tenant]) and rng.random() < 0.7:
            layout, earlier = rng.choice(sent)
            layout = [(gap, picture ^ (rng.random() < 0.25)) for gap, picture in layout]
            if rng.random() < 0.75:
                request = replace(request, adapters=earlier.adapters, activations=())
        else:
            layout = [
                (rng.choice([0, 0, 1, 3]), rng.randrange(6)) for _ in range(rng.randint(1, 2))
            ]
        sent.append((layout, request))
        spans, images = [], self._config.images
        for gap, picture in layout:
            start = gap + (spans[-1].stop if spans else 0)
            own = self._tower.spans(picture, _PICTURES[picture], start)
            is_too_long = images.is_bidirectional and own[0].grid.size > self._config.max_rows
            spans += [] if is_too_long or own[-1].stop > MAX_LENGTH - 3 else own
        if not spans:
            return processed
        text = (7,) * spans[-1].stop + request.prompt[: rng.choice([0, 0, 1, 2, 2])]
        prompt, first = with_placeholders(text, spans), request.first_hidden
        request = replace(
            request,
            prompt=prompt,
            images=tuple(spans),
            max_tokens=min(request.max_tokens, MAX_LENGTH - len(prompt)),
            first_hidden=first and min(first, len(prompt) - 1),
            activations=tuple(at if at < len(prompt) else 10**6 for at in request.activations),
        )
        return replace(processed, request=request, prompt_token_ids=list(prompt))

    def submit(self, work):
        future = Future()
        self.reads[future] = work
        future.add_done_callback(self.reads.pop)
        return future

    def close(self):
        self.reads.clear()

    def tick(self):
        for future, work in [*self.reads.items()]:
            if self._rng.random() < self._world.setup.load_rate:
                self._reading = work.args[0].image.digest[0]
                work()
                future.set_result(None)

    def check_plan(self, plan):
        encoder, seen = self._world.scheduler.encoder, self._seen
        for sequence, count in plan:
            if not (request := sequence.group.request).images:
                continue
            assert IMAGE not in sequence.draft, "an image's token is drafted"
            for _, rows in sequence.step_input(count).images:
                scope = request.tenant.name, request.cache_salt
                _, owner = self._owners.setdefault(id(rows.base), (rows.base, scope))
                assert owner == scope, "tenants or salts share embeddings"
            seen["drafted after an image"] += bool(sequence.draft)
        for each in encoder.holders:
            is_wanted = each.spans[min(each.crops)].stop > each.num_computed
            assert is_wanted or each.group in each.group.call.waiting, "embeddings are hoarded"
        for crop in encoder.planned:
            stages = [stage for stage, _ in crop.pieces]
            assert len({*stages}) == len(stages), "a step's pieces are not joined"
            seen["crop encoded in several steps"] += bool(crop.encoding)
            seen["encoding shared"] += len({user.group for user in crop.users}) > 1
        seen["span passed the budget"] += sum(count for _, count in plan) > self._config.max_rows
        seen["stepped while an image was read"] += bool(plan and self.reads)

    def check(self):
        scheduler, tower = self._world.scheduler, self._tower
        encoder, running = scheduler.encoder, scheduler.running
        held = {(each, crop) for each in running for crop in getattr(each, "crops", {}).values()}
        crops = encoder._crops.values()
        assert held == {(user, crop) for crop in crops for user in crop.users}, "a crop leaks"
        assert {each for each, _ in held} == {*encoder.holders}, "a holder leaks"
        missing = {crop for crop in crops if crop.embeddings is None}
        assert missing == {crop for task in encoder.tasks.values() for crop in task.crops}
        assert not any(crop.key in encoder.cache._entries for crop in missing), "it encodes twice"
        opened = Counter(task.tenant for task in encoder.tasks.values() if task.is_open)
        assert max(opened.values(), default=0) <= self._most, "too many images are open"
        assert len(tower.encodings) <= opened.total() >= len(self.reads), "work outlives its task"
        if not self._world.commands:  # which may hold a read's result
            assert len(tower.patches) <= 2 * opened.total(), "patches outlive their task"
            assert opened or not tower.adapters, "a tower's adapter outlives its tasks"
        num_bytes = sum(each.nbytes for each in encoder.cache._entries.values())
        assert num_bytes == encoder.cache.num_bytes <= self._config.images.cache_bytes
        assert tower.num_loads <= 1, "the tower loads twice"
        self._seen["image waited in the queue"] += opened.total() < len(encoder.tasks)

    def _maybe_fail(self, fault, picture):
        if not self._world.happens(fault, 1 if fault == "encoding failed" else 2.5):
            return
        digest = bytes([self._reading if picture is None else picture])
        for caller in self._world.open.values():
            if any(span.image.digest == digest for span in caller.request.images):
                caller.excuses.add(GenerationError)
        raise MemoryError
