"""What stands in for the device, the adapters' folders and the loader's threads, faults and all."""

from functools import partial

from multigraft.backends.interface import DEFERRED, DeviceLostError, SequenceOutput
from multigraft.core.adapter import Adapter, AdapterRef, StaleAdapterError, TowerDeltas
from multigraft.errors import AdapterError
from multigraft.lora.loader import Loader
from tests.simulation.broken import escapes
from tests.simulation.model import NAN_WEIGHTS, Hashes

_NUM_FOLDERS = 4
_RARE = 0.05  # of the fault rate: a fault that ends the engine


class Weights:
    def __init__(self, device, content, num_values):
        self._device, self.content, self._num_values = device, content, num_values
        device.num_live_values += num_values

    def __del__(self):
        self._device.num_live_values -= self._num_values


class Device(Hashes):
    bytes_per_value = 2

    def __init__(self, setup, happens, rng, blame):
        """`blame` is told of each input that a passing fault hits alone."""
        super().__init__(setup.config)
        self.adapter_budget_bytes = setup.adapter_values * self.bytes_per_value
        self.num_live_values, self.is_lost = 0, False
        self._defers = setup.config.runs_ahead
        self.seconds = 0.0  # that its steps have taken
        self._happens, self._rng, self._blame = happens, rng, blame

    def prepare_adapter(self, modules):
        self._maybe_get_lost()
        if self._happens("no memory for an adapter", 0.5):
            raise MemoryError
        return Weights(self, **modules)

    def run(self, batch):
        self._check_rows(batch)
        self._maybe_get_lost()
        self.seconds += 1 + sum(len(seq_input.tokens) for seq_input in batch) / 50
        if self._happens("step failed", 0.5):
            self.spoil(batch, None)
            if len(batch) == 1:
                self._blame(batch[0])
            raise MemoryError
        outputs = super().run(batch)
        for row, each in enumerate(batch if self._defers else ()):
            is_plain = (len(each.sample_specs) == 1 or each.num_hidden) and not each.targets
            if each.may_defer and is_plain and self._happens("deferred", 2):
                outputs[row] = DEFERRED
        if self._happens("NaN row", 0.3):
            row = self._rng.randrange(len(batch))
            self.spoil([batch[row]], None)
            self._blame(batch[row])
            outputs[row] = SequenceOutput(False, (), ())
        return outputs

    @escapes
    def _check_rows(self, batch):
        num_rows = sum(len(seq_input.tokens) for seq_input in batch)
        assert num_rows <= self._config.max_rows, "too many rows in a batch"

    def _maybe_get_lost(self):
        if self.is_lost or self._happens("device lost", _RARE):
            self.is_lost = True
            raise DeviceLostError("the device fell out")


class Folders:
    """A source is a number, because the order of a set of strings would differ in a replay."""

    def __init__(self, happens, rng, has_towers):
        self._happens, self._rng, self._has_towers = happens, rng, has_towers
        self.contents = {}  # by ref, of every version there has been
        self.towers = {}  # likewise, the content of its changes to the tower, or None
        self.refs = [self._write(source) for source in range(_NUM_FOLDERS)]

    def rewrite(self):
        """Returns the version that is gone."""
        source = self._rng.randrange(_NUM_FOLDERS)
        old, self.refs[source] = self.refs[source], self._write(source)
        return old

    def _write(self, source):
        # Few contents, so that two folders or versions sometimes hold the same weights.
        content = NAN_WEIGHTS if self._happens("NaN adapter", 0.3) else self._rng.randint(1, 9)
        version, num_values = len(self.contents), self._rng.choice([1, 1, 2, 3])
        tower = self._rng.choice([None, None, 1, 2]) if self._has_towers else None
        if tower:  # An adapter's digest says nothing of its tower, so let them be equal.
            content = min(content, 1)
            tower = NAN_WEIGHTS if self._happens("NaN tower", 1) else tower
        deltas = None if tower is None else TowerDeltas(str(tower), {"content": tower})
        adapter = Adapter(str(content), {"content": content, "num_values": num_values}, (), deltas)
        is_broken = self._happens("broken adapter", 1)
        read = partial(self._read, source, version, None if is_broken else adapter)
        ref = AdapterRef(source, version, num_values, read)
        self.contents[ref], self.towers[ref] = content, tower
        return ref

    def _read(self, source, version, adapter):
        if self.refs[source].version != version:
            raise StaleAdapterError("the files have changed")
        if adapter is None:
            raise AdapterError("the weights are truncated")
        return adapter


class SlowLoader(Loader):
    """The real handling of a load's errors. A load ends when the simulation says so."""

    def __init__(self, backend, on_result, _, draft_backend):
        self._backends = [backend, draft_backend] if draft_backend else [backend]
        self._on_result, self.pending = on_result, []

    def start(self, ref):
        self.pending.append(ref)

    def finish(self, ref):
        self.pending.remove(ref)
        self._on_result(ref, result := self._load(ref))
        return result

    def close(self):
        self.pending.clear()
