"""LoRAs in GGUF form, against the PEFT adapters that they were converted from."""

import io
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from multigraft.errors import AdapterError
from multigraft.lora.peft.plan import AdapterReader
from multigraft.lora.source import folder
from multigraft.model.files.hub import Hub
from multigraft.model.gguf.header import read_header
from multigraft.model.load import open_model
from tests.fuzzing import FLOATS, TEXTS, fuzz
from tests.lora.gguf_lora import save_gguf
from tests.lora.trained import Family
from tests.model.gguf.writing import write

ENDS = ["embed_tokens", "lm_head"]
STACKS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
MIXER = r".*\.(in_proj|[qkvo]_proj|shared_experts\.\w+_proj|\w+put_linear)"
# What the converter does differs between these.
CASES = {
    "llama3": {"modules_to_save": ["input_layernorm", "model.norm"]},
    "qwen2": {"target_modules": ["q_proj", *ENDS]},
    "gemma3": {"modules_to_save": ["k_norm", "post_attention_layernorm"]},
    "gemma4": STACKS | {"target_modules": ["k_proj", "router.proj", "embed_tokens_per_layer"]},
    "gpt2": {},
    "gpt_oss": STACKS | {"target_modules": ["q_proj"]},
    "granite4": {"target_modules": MIXER},
    "mixtral": STACKS | {"target_modules": ["k_proj", "gate"]},
    "nemotron_h": {"target_modules": MIXER, "target_parameters": ["experts.up_proj"]},
    "phi3": {},
    "qwen3_5": {"modules_to_save": ["input_layernorm", "linear_attn.norm"]},
    "qwen3_next": STACKS | {"target_modules": ["in_proj_qkvz", "in_proj_ba", "shared_expert_gate"]},
}


def read(model, path):
    return folder.check_folder(AdapterReader(model, None, None), path, None).ref.read()


def changes(adapter):
    """By module, the change to its weight, or a norm's new weight."""
    return {
        name: delta.gain if delta.a is None else delta.scale * delta.b.astype(float) @ delta.a
        for name, delta in adapter.modules.items()
    }


def assert_same(adapter, wanted, factor=1.0):
    found, wanted = changes(adapter), changes(wanted)
    assert found.keys() == wanted.keys()
    for name, change in wanted.items():
        np.testing.assert_allclose(found[name], factor * change, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("name", CASES)
def test_every_module_changes_as_under_peft(families, name, tmp_path):
    family = families(name)
    trained, model = family.train(**CASES[name]), open_model(str(family.path), Hub(), None, None)
    path = save_gguf(trained.live, family.path, tmp_path / "a.gguf")
    assert_same(read(model, path), read(model, trained.path))


@pytest.mark.parametrize("name", ["llama3", "qwen3_next"])
def test_logprobs_are_peft_s(families, name, tmp_path):
    family = families(name)
    trained = family.train(**CASES[name])
    path = save_gguf(trained.live, family.path, tmp_path / "a.gguf")
    with family.open("float32") as llm:
        assert trained.error(llm, path) < 1e-3 < 0.05 < family.distance(trained)


@pytest.mark.parametrize(("kind", "error"), [("F16", 1e-3), ("BF16", 1e-2), ("Q8_0", 2e-2)])
def test_types(families, kind, error, tmp_path):
    family = families("llama3")
    trained, model = family.train(r=32), open_model(str(family.path), Hub(), None, None)
    found = changes(read(model, save_gguf(trained.live, family.path, tmp_path / "a.gguf", kind)))
    for name, wanted in changes(read(model, trained.path)).items():
        assert 0 < np.linalg.norm(found[name] - wanted) < error * np.linalg.norm(wanted)


@pytest.fixture
def convert(llama, tmp_path):
    """From a live adapter, or a plain one, and changes to the file's keys and tensors."""

    def convert(live=None, keys=(), tensors=()):
        def edit(*tables):
            for table, new in zip(tables, (keys, tensors), strict=True):
                table.update(new)
                for name in [name for name, value in table.items() if value is None]:
                    del table[name]

        return save_gguf(live or llama.graft(), llama.folder, tmp_path / "a.gguf", edit=edit)

    return convert


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({"rank_pattern": {"k_proj": 2, "up_proj": 7}}, {}),
        ({"use_rslora": True}, {"adapter.lora.use_rslora": True}),
        ({"lora_alpha": 4}, {"adapter.lora.alpha": 0.0}),
        ({"lora_alpha": 4}, {"adapter.lora.alpha": None}),
    ],
)
def test_scales(llama, save, convert, options, keys):
    saved = save(llama.graft(**options))
    saved.assert_equals(read(llama.model, convert(saved.live, keys)))


def test_an_activated_lora(check, convert):
    assert check(convert(None, {"adapter.alora.invocation_tokens": [1, 2]})).invocation == (1, 2)


def test_the_digest_is_of_what_decides_the_answers(llama, convert):
    def digest(*arguments):
        return read(llama.model, convert(*arguments)).digest

    assert digest() == digest(None, {"general.name": "another"})
    assert len({digest(), digest(llama.graft(seed=1)), digest(llama.graft(lora_alpha=2))}) == 3


Q = "blk.0.attn_q.weight"


@pytest.mark.parametrize(
    ("keys", "tensors", "said"),
    [
        ({"general.architecture": "qwen2"}, {}, "'qwen2', and .* is llama"),
        ({"general.type": "model"}, {}, "is a GGUF model, not an adapter"),
        ({"general.type": None}, {}, "is a GGUF model, not an adapter"),
        ({"general.type": "mmproj"}, {}, "is a multimodal projector"),
        ({"general.type": None, "general.architecture": "controlvector"}, {}, "control vector"),
        ({"adapter.type": "ia3"}, {}, "adapter.type is 'ia3'"),
        ({"adapter.alora.invocation_tokens": [1, 10**6]}, {}, "alora_invocation_tokens holds"),
        ({"adapter.lora.alpha": "16"}, {}, "adapter.lora.alpha is '16'"),
        ({"adapter.lora.alpha": float("nan")}, {}, "adapter.lora.alpha is nan"),
        ({}, {f"{Q}.lora_b": None}, rf"{Q}\.lora_b is missing"),
        ({}, {f"{Q}.lora_a": None}, rf"{Q}\.lora_a is missing"),
        ({}, {f"{Q}.lora_a": np.ones((16, 4))}, r"has shape \(16, 4\); .* needs \(4, 16\)"),
        ({}, {f"{Q}.lora_a": np.full((4, 16), np.inf)}, "NaN or infinity"),
        ({}, {Q: np.ones((16, 16))}, "is a whole weight"),
        ({}, {"output_norm.weight": np.ones(3)}, r"output_norm.weight has shape \(3,\)"),
        ({}, {"blk.3.attn_q.weight.lora_a": np.ones((4, 16))}, r"blk\.3.* is not a tensor"),
    ],
)
def test_refusals_name_the_file(llama, convert, keys, tensors, said):
    path = convert(None, keys, tensors)
    with pytest.raises(AdapterError, match=f"^{re.escape(str(path))}: .*{said}"):
        read(llama.model, path)


def test_limits(llama, convert):
    path, size = convert(), sum(p.numel() for p in llama.graft().parameters() if p.requires_grad)
    assert llama.registry(4, size).resolve(path)
    for limits, said in ((3, size), "max_lora_rank"), ((4, size - 1), "adapter_memory_bytes"):
        with pytest.raises(AdapterError, match=said):
            llama.registry(*limits).resolve(path)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A model whose converter splits, stacks and shifts, and an adapter that has it all."""
    family = Family("qwen3_next", root := tmp_path_factory.mktemp("fuzz"))
    targets = {"target_modules": ["in_proj_qkvz", "q_proj", *ENDS], "layers_to_transform": None}
    live = family.train(**STACKS | targets, r=2, modules_to_save=["model.norm"]).live
    return family, live, open_model(str(family.path), Hub(), None, None), root / "a.gguf"


def read_or_refuse(model, path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("multigraft.lora.source.version._MAX_WAIT_NS", -1)
        try:
            read(model, path)
        except AdapterError as error:
            assert str(path) in str(error)


def test_a_damaged_header_is_read_or_refused(sound):
    family, live, model, path = sound
    data = save_gguf(live, family.path, path).read_bytes()
    size = read_header(io.BytesIO(data), ValueError).size

    @fuzz(100)
    @given(st.dictionaries(st.integers(0, size), st.integers(0, 255), max_size=2), st.data())
    def run(changes, more):
        damaged = bytearray(data)
        for place, value in changes.items():
            damaged[place] = value
        path.write_bytes(damaged[: None if changes else more.draw(st.integers(0, len(data)))])
        read_or_refuse(model, path)

    run()


def test_any_tensors_and_keys_are_read_or_refused(sound):
    family, live, model, path = sound
    tables = []
    save_gguf(live, family.path, path, edit=lambda *both: tables.extend(map(dict, both)))
    keys, tensors = tables
    stems = {name.rpartition(".lora_")[0] or name for name in tensors}
    stems |= {f"blk.0.{x}" for x in ("ssm_in.weight", "ssm_a", "ssm_conv1d.weight")}
    stems |= {"blk.0.ffn_gate_up_exps.weight", "blk.0.ssm_norm.weight"}
    sizes = st.sampled_from(sorted({1, *(n for each in tensors.values() for n in each.shape)}))
    shapes = st.lists(sizes, min_size=1, max_size=3).filter(lambda shape: np.prod(shape) < 2**17)
    endings = st.sampled_from([[""], [".lora_a"], [".lora_b"], [".lora_a", ".lora_b"]])
    others = "adapter.lora.use_rslora", "general.base_model.0.repo_url"
    values = st.booleans() | st.integers(-1, 9) | FLOATS.filter(lambda x: x != 1e300)
    values |= TEXTS.filter(lambda text: text and text.isprintable()) | st.just([1, 2])

    @fuzz(100)
    @given(st.data())
    def run(data):
        new_keys, new = dict(keys), {k: np.ascontiguousarray(v) for k, v in tensors.items()}
        if data.draw(st.integers(0, 3)) == 3:
            new_keys[data.draw(st.sampled_from([*list(keys)[1:], *others]))] = data.draw(values)
        else:
            stem = data.draw(st.sampled_from(sorted(stems)))
            for ending in data.draw(endings):
                new[stem + ending] = np.ones(data.draw(shapes), np.float32)
        read_or_refuse(model, write(path, new, new_keys, new_keys.pop("general.architecture")))

    run()
