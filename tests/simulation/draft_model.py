"""The real draft model, on a device that computes what the base does but errs now and then."""

from dataclasses import replace

from multigraft.backends.interface import Scores
from multigraft.core.speculation.draft_model import BackendDraftModel, DraftModelConfig
from tests.simulation import accounts
from tests.simulation.broken import escapes
from tests.simulation.machine import Device
from tests.simulation.model import NUM_SAMPLED, VOCAB
from tests.simulation.traffic import MAX_LENGTH, draw_cache_size

COST = 0.02


def _erred(token):
    return (token + 1) % NUM_SAMPLED


class DraftDevice(Device):
    def __init__(self, setup, happens, rng):
        base = setup.config
        self.block_size, self.max_rows = base.block_size, rng.choice([3, 64, 64])
        self.cache_size = draw_cache_size(
            rng, base.windows, self.block_size, self.max_rows, bool(base.cache_size.num_slots)
        )
        self.config = replace(base, cache_size=self.cache_size, max_rows=self.max_rows)
        super().__init__(replace(setup, config=self.config), happens, rng, lambda _: None)

    def run(self, batch):
        return [
            output._replace(
                tokens=[_erred(t) if self._rng.random() < 0.2 else t for t in output.tokens],
                scores=[Scores(-0.1, 1, (), ())] * len(output.tokens),
            )
            for output in super().run(batch)
        ]

    def _maybe_get_lost(self):
        """It is lost with the base's device or not at all."""


class CheckedDraftModel(BackendDraftModel):
    """A fault in its cache would change no answer, so its drafts are checked themselves."""

    def __init__(self, world):
        self.device = DraftDevice(world.setup, world.happens, world.rng)
        self.carries_adapters, self._world = world.rng.random() < 0.7, world
        config = DraftModelConfig(
            windows=self.device.config.windows,
            max_length=world.rng.choice([9, MAX_LENGTH, MAX_LENGTH]),
            vocab_size=VOCAB,
            break_even_context=100,
            cost=COST,
            carries_adapters=self.carries_adapters,
            shares_cache=self.device.config.shares_cache,
        )
        super().__init__(self.device, config, self._on_step_failure)

    @escapes
    def propose(self, wanted):
        assert not any(each.group.request.images for each, _ in wanted), "it cannot read images"
        drafts = super().propose(wanted)
        for (sequence, limit), draft in zip(wanted, drafts, strict=True):
            assert len(draft) <= limit, "the model drafts more than was asked"
            caller = self._world.caller_of(sequence)
            if caller.solo and (self.carries_adapters or not caller.blend):
                right = caller.solo[sequence.sample].tokens[len(sequence.tokens) :]
                for token, wanted_token in zip(draft, right, strict=False):
                    if token != wanted_token:
                        assert token == _erred(wanted_token), "the draft model's cache is wrong"
                        break
        return drafts

    def check(self, running):
        assert self._sequences.keys() <= {*running}, "the draft model keeps a sequence that left"
        accounts.check_pools(self.cache, self._allocated, self.device.config)

    @escapes
    def _on_step_failure(self, error):
        if not isinstance(error, MemoryError) and "a kernel failed" not in str(error):
            raise error
