"""Any config, header and names give an adapter that runs, or an AdapterError."""

import io
import json
import math
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import event, given
from hypothesis import strategies as st

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cpu.backend import CpuBackend
from multigraft.backends.interface import SampleSpec, Sampling, SequenceInput
from multigraft.errors import AdapterError
from multigraft.lora.peft.config import UNSUPPORTED, USED, parse_peft_config
from multigraft.lora.peft.keys import ENDINGS
from multigraft.lora.peft.plan import AdapterReader
from multigraft.model.cache import cache_layout
from multigraft.model.files.hub import Hub
from multigraft.model.files.safetensors_header import Header, read_header
from multigraft.model.files.stored import DTYPES
from multigraft.model.load import open_model
from tests.fuzzing import INTEGERS, TEXTS, edited, fuzz, json_values

MAX_VALUES = 10**6
ENDS = ["embed_tokens", "lm_head"]
KINDS = [
    ("llama3", {"use_dora": True, "target_modules": ["q_proj", *ENDS]}),
    ("llama3", {"target_modules": ["up_proj"], "modules_to_save": [*ENDS, "norm"], "added": 2}),
    ("llama3", {"target_modules": ["o_proj"], "lora_bias": True, "rank_pattern": {"o_proj": 2}}),
    ("llama3", {"ia3": True}),
    ("gpt2", {"target_modules": ["c_attn"], "trainable_token_indices": [3, 9], "bias": "all"}),
    ("gpt2", {"target_modules": ["c_fc", "wte"], "modules_to_save": ["lm_head"]}),
    ("mixtral", {"target_modules": [], "target_parameters": ["gate_up_proj", "gate.weight"]}),
    ("gpt_oss", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ("gemma4", {"target_modules": ["embed_tokens_per_layer", "router.proj"]}),
]
WORDS = [
    *ENDS,
    *ENDINGS.values(),
    *("0", "1", "all-linear", "base_layer", "down_proj", "experts", "gate", "gate_up_proj", "IA3"),
    *("language_model", "layers", "LORA", "mlp", "model", "modules_to_save", "norm", "q_proj"),
    *("original_module", "vision_tower", "wpe", "wte", "", ".*", "(", "(?P<idx>)", "(?i)", "a{9}"),
    *("attn", "down_projs", "layer_scalar", "linear", "router", "sinks", "w3"),
]
VALUES = json_values(WORDS) | st.lists(st.sampled_from(WORDS)) | st.lists(INTEGERS, max_size=3)


class Seed:
    """An adapter that PEFT saved, and all that it takes to run one like it."""

    def __init__(self, family, options):
        folder, model = (
            family.train(**options).path,
            open_model(str(family.path), Hub(), None, None),
        )
        self.config = json.loads((folder / "adapter_config.json").read_text())
        for value in self.config.values():
            if isinstance(value, list):
                value.sort()  # PEFT's order changes from run to run.
        with (folder / "adapter_model.safetensors").open("rb") as file:
            header = json.loads(read_header(file, AdapterError).text)
        self.shapes = {name: each["shape"] for name, each in header.items() if "shape" in each}
        self.reader = AdapterReader(model, None, MAX_VALUES)
        config = EngineConfig(num_threads=1, kv_cache_memory_bytes=2**20)
        self.backend = CpuBackend(model.program, model.read, config, 16)
        self.blocks = [[0] for _ in cache_layout(model.program).windows]

    def run(self, config, header, num_bytes):
        """The file is as long as its header says, which a sparse file can always be."""
        text = json.dumps(header).encode()
        plan = self.reader.plan(parse_peft_config(config), Header(text, 8 + len(text) + num_bytes))
        assert num_bytes < 2**30
        adapter = self.reader.read(plan, io.BytesIO(b"\x3c" * num_bytes))
        blend = [(self.backend.prepare_adapter(adapter.modules), 1.0)]
        sample_spec = SampleSpec(Sampling(), plan.vocab_size)
        work = SequenceInput([plan.vocab_size - 1], 0, self.blocks, blend, [sample_spec])
        return self.backend.run([work])[0]

    def run_or_refuse(self, config, header, num_bytes):
        try:
            self.run(config, header, num_bytes)
        except AdapterError:
            return event("refused")
        return event("ran")


def laid_out(shapes, dtype="F32"):
    header, end = {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + DTYPES[dtype].itemsize * math.prod(shape)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    return header, end


@pytest.fixture(scope="module")
def seeds(families):
    seeds = [Seed(families(name), options) for name, options in KINDS]
    assert all(seed.run(seed.config, *laid_out(seed.shapes)).finite for seed in seeds)
    return seeds


kinds = st.integers(0, len(KINDS) - 1)


@fuzz(250)
@given(kinds, st.data())
def test_any_config(seeds, kind, data):
    seed = seeds[kind]
    used = {key: value for key, value in seed.config.items() if key in USED}
    config = edited(data.draw, used, [*sorted(USED), min(UNSUPPORTED), "q_proj"], VALUES)
    seed.run_or_refuse(config, *laid_out(seed.shapes))


@fuzz(100)
@given(kinds, st.data())
def test_any_header(seeds, kind, data):
    seed, keys = seeds[kind], ["__metadata__", "dtype", "shape", "data_offsets"]
    header, num_bytes = laid_out(seed.shapes)
    seed.run_or_refuse(seed.config, edited(data.draw, header, keys, json_values(keys)), num_bytes)


@fuzz(300)
@given(kinds, st.sampled_from(sorted(DTYPES)), st.data())
def test_any_names_and_shapes(seeds, kind, dtype, data):
    seed, draw = seeds[kind], data.draw
    shapes = dict(seed.shapes)
    for _ in range(draw(st.integers(1, 2))):
        name = draw(st.sampled_from(list(shapes) or [""]))
        shape, parts = shapes.get(name, []), name.split(".")
        at, edit = draw(st.integers(0, len(parts))), draw(st.integers(0, 5))
        if edit == 0:
            shapes.pop(name, None)
        elif edit == 1:
            shapes[name] = draw(st.permutations(shape) | st.lists(INTEGERS, max_size=3))
        elif edit == 2 and shape:  # as another rank or vocabulary would
            old, new = draw(st.sampled_from(shape)), draw(INTEGERS)
            shapes = {key: [new if n == old else n for n in each] for key, each in shapes.items()}
        else:
            words = draw(st.lists(st.sampled_from(WORDS) | TEXTS, max_size=2))
            parts[at : at + draw(st.sampled_from([0, 1, 2, 9]))] = words
            shapes[".".join(parts)] = shapes.pop(name, []) if edit == 3 else shape
    seed.run_or_refuse(seed.config, *laid_out(shapes, dtype))


@fuzz(100)
@given(st.sampled_from([0, 1, 2, 9, 2**25, 2**63]), st.binary(max_size=12), st.booleans())
def test_any_bytes(seeds, length, text, is_true):
    file = io.BytesIO((len(text) if is_true else length).to_bytes(8, "little") + text)
    with pytest.raises(AdapterError):
        seeds[0].reader.plan(parse_peft_config(seeds[0].config), read_header(file, AdapterError))


@pytest.mark.parametrize(
    ("rank", "extra", "said"),
    [
        (2**24, {}, "adapter_memory_bytes"),
        (2**50, {}, "adapter_memory_bytes"),
        (2, {"vision_tower.weight": [2**28]}, "values that change no answer"),
        (2, {"x" + ".base_layer" * 20_000: [1]}, "at most 512 printable"),
        (2, {"x\ud800\n": [1]}, "at most 512 printable"),
    ],
    ids=["rank", "vast rank", "unused", "long name", "odd name"],
)
def test_huge_claim_is_refused_before_memory_is_taken(seeds, rank, extra, said):
    seed = seeds[2]
    shapes = {name: [rank if n == 2 else n for n in shape] for name, shape in seed.shapes.items()}
    tracemalloc.start()
    try:
        with pytest.raises(AdapterError, match=said):
            seed.run(seed.config | {"rank_pattern": {"o_proj": rank}}, *laid_out(shapes | extra))
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_compressed_file_that_would_swell(saved, check):
    saved.weights.unlink()
    with zipfile.ZipFile(saved.path / "adapter_model.bin", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/0", np.zeros(2**25, np.uint8).data, compresslevel=1)
    with pytest.raises(AdapterError, match="unpack to 33554432 bytes"):
        check(saved.path)
