"""The adapters of a soak, and a trainer that keeps rewriting and deleting some of them."""

import json
import math
import random
import shutil
import time
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import save_file

from benchmarks.harness.shape import Shape

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
NAMES = [f"a{index}" for index in range(200)]
REWRITTEN, DELETED = NAMES[0::5], NAMES[1::10]
BROKEN = {"cut": WEIGHTS, "bare": CONFIG, "nan": "lora_B", "wide": "lora_A", "huge": "rank"}
RANK, MAX_RANK, TARGETS = 4, 16, ("q_proj", "v_proj")
MAX_LOADED = 20  # adapters in memory
REWRITE_GAP_SECONDS = 2.2  # A folder must be still for a second before its save counts as whole.


@dataclass
class _Save:
    """A version of an adapter, and the times between which it may have been on disk."""

    version: int
    began: float
    replaced: float = math.inf


class Folders:
    def __init__(self, model, root):
        self.shape, self.served, self._kept = Shape.of(model), root / "served", root / "kept"
        self.tenants_file = root / "tenants.yaml"
        self._modules = self.shape.modules(TARGETS)
        self.adapter_bytes = 2 * RANK * sum(map(sum, self._modules.values()))
        self.num_rewrites = self.num_deletions = 0
        self._saves = {name: [_Save(0, -math.inf)] for name in NAMES}
        for index, name in enumerate(NAMES):
            for version in range(1 + (name in REWRITTEN)):
                self._write(self._version(name, version), [index, version], alpha=8 >> version)
            shutil.copytree(self._version(name, 0), self.served / name)
        self._write_broken()

    def versions(self, name, start, end):
        """Return copies of the versions that were on disk at some time from `start` to `end`."""
        return {
            self._version(name, save.version)
            for save in self._saves[name]
            if save.began <= end and start <= save.replaced
        }

    def churn(self, seed, over):
        picks, missing = random.Random(seed), set()
        while not over.wait(0.25):
            name = picks.choice(REWRITTEN + DELETED)
            if name in missing:
                missing.remove(name)
                self._saves[name].append(_Save(0, time.monotonic()))
                shutil.copytree(self._version(name, 0), self.served / ".new")
                (self.served / ".new").rename(self.served / name)
            elif name in DELETED:
                missing.add(name)
                shutil.rmtree(self.served / name)
                self._saves[name][-1].replaced = time.monotonic()
                self.num_deletions += 1
            elif time.monotonic() > self._saves[name][-1].began + REWRITE_GAP_SECONDS:
                self._rewrite(name, pause=picks.uniform(0, 0.2))

    def _rewrite(self, name, pause):
        """Save in place, the config last, as PEFT does. A half-saved mix has its own digest."""
        previous = self._saves[name][-1]
        source = self._version(name, 1 - previous.version)
        self._saves[name].append(_Save(1 - previous.version, time.monotonic()))
        shutil.copyfile(source / WEIGHTS, self.served / name / WEIGHTS)
        previous.replaced = time.monotonic()
        time.sleep(pause)
        shutil.copyfile(source / CONFIG, self.served / name / CONFIG)
        self.num_rewrites += 1

    def _version(self, name, version):
        return self._kept / f"{name}.{version}"

    def _write_broken(self):
        cut, bare = (self._write(self.served / name) for name in ("cut", "bare"))
        (cut / WEIGHTS).write_bytes((cut / WEIGHTS).read_bytes()[:-100])
        (bare / CONFIG).unlink()
        self._write(self.served / "nan", size=math.nan)
        self._write(self.served / "loud", size=1e4)  # This one can overflow in a step.
        self._write(self.served / "wide", widening=2)
        self._write(self.served / "huge", rank=2 * MAX_RANK)

    def _write(self, folder, seed=0, alpha=RANK, rank=RANK, size=0.25, widening=1):
        rng, tensors = np.random.default_rng(seed), {}
        for module, (inputs, outputs) in self._modules.items():
            a = rng.standard_normal((rank, inputs * widening), np.float32) / inputs**0.5
            b = rng.standard_normal((outputs, rank), np.float32) * size / rank**0.5
            tensors[f"base_model.model.{module}.lora_A.weight"] = a.astype(np.float16)
            tensors[f"base_model.model.{module}.lora_B.weight"] = b.astype(np.float16)
        folder.mkdir(parents=True)
        save_file(tensors, folder / WEIGHTS)
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "target_modules": TARGETS}
        (folder / CONFIG).write_text(json.dumps(config))
        return folder
