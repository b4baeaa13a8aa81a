import shutil
from functools import cache

import pytest

from multigraft import LLM, SamplingParams
from multigraft.api.engine_config import EngineConfig
from multigraft.api.lora_request import PinnedName, ServedName
from multigraft.lora.source.adapter_dir import open_adapter_dir
from multigraft.utils.deferred import run


class Rollouts:
    """An engine with an adapter dir. A version is known by the seed of its weights."""

    def __init__(self, llm, make):
        self.llm, self.engine, self.folder = llm, llm.engine, make
        self.digest = cache(lambda seed: self._ask(make(seed))[0])
        self._seeds = {self._ask(make(seed)): seed for seed in range(8)}
        assert len({tokens for _, tokens in self._seeds}) == 8

    def open(self, location, cache=None):
        self.dir = open_adapter_dir(location, EngineConfig(adapter_cache_dir=cache and str(cache)))
        self.engine._registry._mirror = getattr(self.dir, "_mirror", None)
        self.engine._registry.table.clear()
        self.engine.serve_adapter_dir(self.dir)

    def push(self, seed, name="sql", keep=5):
        with self.dir.storage.upload() as upload:
            source = self.folder(seed) if isinstance(seed, int) else seed
            shutil.copytree(source, upload.folder, dirs_exist_ok=True)
            self.dir.storage.share(upload)
            return run(self.engine.push_adapter(name, upload.id, keep))

    def roll_back(self, seed=None, name="sql"):
        prefix = None if seed is None else self.digest(seed)[:10]
        return run(self.engine.roll_back_adapter(name, prefix))

    def serves(self, model="sql"):
        return self._seeds[self._ask(PinnedName(model) if "@" in model else ServedName(model))]

    def pinned(self, seed, name="sql"):
        return self.serves(f"{name}@{self.digest(seed)}")

    def versions(self, name="sql"):
        """Newest first, with the current one in a list."""
        seeds = {digest: seed for (digest, _), seed in self._seeds.items()}
        return [
            [seeds.get(each.digest)] if each.is_current else seeds.get(each.digest)
            for each in run(self.engine.adapter_versions(name))
        ]

    def listing(self):
        return run(self.engine.served_adapters())

    def _ask(self, adapter):
        params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=8)
        [output] = self.llm.generate("Once", params, lora_request=adapter, use_tqdm=False)
        return output.adapter_digest, tuple(output.outputs[0].token_ids)


@pytest.fixture(scope="session")
def shared_rollouts(tiny_model, make_adapter):
    with LLM(tiny_model, num_threads=1) as llm:
        yield Rollouts(llm, cache(lambda seed: make_adapter(tiny_model, seed=seed)))


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "adapters").mkdir()
    return root


@pytest.fixture
def local(shared_rollouts, root):
    shared_rollouts.open(root)
    return shared_rollouts


@pytest.fixture
def rollouts(local):
    return local
