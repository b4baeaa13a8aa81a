"""Adapters as each trainer saves them, against the PEFT model that holds the same weights."""

import copy
import json
import re
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from multigraft.errors import AdapterError
from multigraft.lora.source.hub import find_base
from multigraft.model.files.hub import Hub
from tests.lora.conftest import Saved
from tests.lora.trained import VOCAB_SIZE, Family

PREFIX = "base_model.model."
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
STACKS = {"target_modules": [], "target_parameters": ["gate_up_proj", "experts.down_proj"]}
RANK = 4


@pytest.fixture(scope="module")
def engines():
    opened = []

    @cache
    def engine(family):
        opened.append(family.open("float32"))
        return opened[-1]

    yield engine
    for llm in opened:
        llm.close()


@pytest.fixture
def assert_served(engines):
    def assert_served(family, trained):
        assert family.distance(trained) > 0.05
        assert trained.error(engines(family)) < 1e-3

    return assert_served


def rewrite(adapter, convert=None, **config):
    """`convert` gives the new tensors from the old ones."""
    saved = Saved(adapter.live, adapter.path)
    if convert:
        tensors = convert(load_file(saved.weights))
        save_file(
            {name: each.contiguous().clone() for name, each in tensors.items()}, saved.weights
        )
    saved.edit_config(**config)
    return saved


def renaming(old, new):
    return lambda tensors: {re.sub(old, new, name): each for name, each in tensors.items()}


@pytest.mark.parametrize(
    "notes",
    [
        {"unsloth_training_method": "qlora", "auto_mapping": {"unsloth_fixed": True}},
        {"nvfp4_merge_aware": {"scale_mode": "fresh", "start_step": None}},
        {"swift_type": "LORA", "lora_dtype": "bf16", "lorap_lr_ratio": 16.0, "use_qa_lora": False},
        {"merge_weights": True, "enable_lora": None, "peft_version": None},
        {"experiment": "run 7", "training_config": {"epochs": 2}, "peft_version": "0.22.0"},
        {"fine_tune_type": "sft", "use_gradient_checkpointing": "unsloth"},
        {"peft_version": "9.0.0", "unsloth_training_method": "lora"},
        {"peft_type": "lora"},
        {"lora_rank": RANK, "alpha": 6, "r": RANK, "lora_alpha": 6},
        {"target_modules": list(r"(?:.*\.)\w+_proj")},
        {"target_modules": ["all-linear"]},
    ],
    ids=lambda notes: next(iter(notes)),
)
def test_configs_that_mean_the_same(saved, check, tmp_path, notes):
    before = check(shutil.copytree(saved.path, tmp_path / "before")).read().digest
    saved.edit_config(**notes)
    saved.assert_equals(adapter := check(saved.path).read())
    assert adapter.digest == before


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"sparsity": 0.5, "peft_version": "0.99.0.dev0@UNKNOWN"}, "sparsity is 0.5"),
        ({"use_gradient_scale": True, "peft_version": "0.99.0"}, "use_gradient_scale is True"),
        ({"use_mora": True}, "use_mora is True"),
        ({"future_config": {"k": 1}}, "future_config is"),
        ({"alpha": 32}, "alpha is 32"),
        ({"Lora_Alpha": 32}, "Lora_Alpha is 32"),
        ({"peft_type": None}, "peft_type is missing; expected 'LORA' or 'IA3'$"),
        ({"lora_alpha": 0}, "lora_alpha is 0 .* verl"),
        ({"lora_B_layout": "mixed"}, "lora_B_layout is 'mixed'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_configs_that_may_mean_something_else(saved, check, changes, said):
    saved.edit_config(**changes)
    with pytest.raises(AdapterError, match=said):
        check(saved.path)


@pytest.mark.parametrize("prefix", [PREFIX * 2, f"pretrained_model.{PREFIX}"])
def test_a_model_that_was_wrapped_again(saved, check, prefix):
    rewrite(saved, renaming(f"^{PREFIX}", prefix))
    saved.assert_equals(check(saved.path).read())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama3", {"use_dora": True, "target_modules": ["q_proj", "embed_tokens"]}),
        ("llama3", {"lora_bias": True, "modules_to_save": ["lm_head", "1.mlp"]}),
        ("llama3", {"ia3": True}),
        ("qwen2", {"trainable_token_indices": [3, 70]}),
        ("qwen2", {"modules_to_save": ["embed_tokens"]}),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_whole", [False, True])
def test_a_state_dict_with_the_adapter_s_name(families, assert_served, name, options, is_whole):
    trained = families(name).train(**options)
    state = {
        key.replace(".default", ".sql"): tensor
        for key, tensor in trained.live.state_dict().items()
        if is_whole or ".default" in key
    }
    rewrite(trained, lambda _: state)
    assert_served(families(name), trained)


def test_trl_s_added_tokens(families, assert_served):
    tokens = {"embed_tokens": [VOCAB_SIZE, VOCAB_SIZE + 1]}
    options = {"trainable_token_indices": tokens, "modules_to_save": ["lm_head"]}
    assert_served(families("llama3"), families("llama3").train(added=2, **options))


def test_a_state_dict_of_two_adapters(saved, check):
    rewrite(saved, renaming(r"(layers\.(\d).*)\.weight", r"\1.run\2.weight"))
    with pytest.raises(AdapterError, match=r"several adapters, \['run0', 'run1', 'run2'\]"):
        check(saved.path)


def test_all_linear_for_attention_alone(llama, save, check):
    saved = rewrite(save(llama.graft(target_modules=ATTENTION)), target_modules="all-linear")
    saved.assert_equals(check(saved.path).read())
    rewrite(saved, lambda tensors: {k: v for k, v in tensors.items() if ".layers.2." not in k})
    with pytest.raises(AdapterError, match=r"layers\.2\.self_attn\.q_proj\S* is missing"):
        check(saved.path)


@pytest.mark.parametrize(
    ("name", "head", "targets"),
    [
        ("llama3", "model.unembed_tokens", "all-linear"),
        ("llama3", "model.unembed_tokens", ["q_proj", "unembed_tokens"]),
        ("qwen2", "model.unembed_tokens", "all-linear"),
        ("qwen2", "model.embed_tokens", ["q_proj", "embed_tokens"]),
    ],
    ids=str,
)
def test_tinker_s_names_for_the_head(families, assert_served, name, head, targets):
    saving = {"save_embedding_layers": False}
    trained = families(name).train(target_modules=["q_proj", "lm_head"], saving=saving)
    rewrite(trained, renaming("lm_head", head), target_modules=targets)
    assert_served(families(name), trained)


@pytest.mark.parametrize("shape", [(0,), (0, 16), (32,)], ids=str)
def test_shards_that_were_not_gathered(saved, check, shape):
    rewrite(saved, lambda tensors: dict.fromkeys(tensors, torch.ones(shape)))
    with pytest.raises(AdapterError, match="ZeRO-3 or FSDP, gather"):
        check(saved.path)


def as_torchtune(family, is_qwen, use_dora):
    """torchtune interleaves rotary pairs except in Qwen, and its export always reorders B."""
    trained = family.train(target_modules=ATTENTION, use_dora=use_dora)
    half = family.module.model.layers[0].self_attn.head_dim // 2

    def exported(key, tensor):
        if re.search("[qk]_proj", key) and not is_qwen and "lora_A" not in key:
            tensor = tensor.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)
        if re.search("[qk]_proj.lora_B", key):
            tensor = tensor.unflatten(0, (-1, half, 2)).transpose(1, 2).flatten(0, 2)
        return tensor

    saved = rewrite(trained, lambda tensors: {k: exported(k, v) for k, v in tensors.items()})
    config = {"r": RANK, "lora_alpha": 6, "target_modules": ATTENTION, "peft_type": "LORA"}
    saved.config.write_text(json.dumps(config))
    return trained


@pytest.mark.parametrize("name", ["mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("use_dora", [False, True])
def test_torchtune(families, assert_served, engines, name, use_dora):
    trained = as_torchtune(families(name), name != "mistral", use_dora)
    if name != "mistral" and not use_dora:
        with pytest.raises(AdapterError, match="If torchtune saved it"):
            trained.error(engines(families(name)))
        (trained.path / "adapter_model.pt").touch()
    assert_served(families(name), trained)


def test_a_short_config_by_hand_is_not_taken_for_torchtune_s(families, assert_served, engines):
    family = families("qwen2")
    config = json.dumps(
        {"peft_type": "LORA", "r": RANK, "lora_alpha": 6, "target_modules": ATTENTION}
    )
    plain, dora = (family.train(target_modules=ATTENTION, use_dora=x) for x in (False, True))
    for each in (plain, dora):
        rewrite(each).config.write_text(config)
    assert_served(family, plain)
    with pytest.raises(AdapterError, match=r"magnitude.* does not target or turn on"):
        dora.error(engines(family))


def per_expert(tensors):
    """Each stack's name, with A as (experts, rank, inputs) and B as (experts, outputs, rank)."""
    for key in [key for key in tensors if "experts" in key and "lora_A" in key]:
        a, b = tensors[key], tensors[key.replace("lora_A", "lora_B")]
        stem = key.removesuffix(".lora_A.weight")
        yield stem, a.unflatten(0, (-1, RANK)), b.unflatten(1, (RANK, -1)).permute(2, 0, 1)


def restacking(is_swapped=False, is_grouped=False):
    def convert(tensors):
        for stem, a, b in per_expert(tensors):
            a, b = (b.mT, a.mT) if is_swapped else (a, b)
            b = b.permute(1, 0, 2) if is_grouped else b.permute(1, 2, 0)
            tensors[f"{stem}.lora_A.weight"] = a.flatten(0, 1)
            tensors[f"{stem}.lora_B.weight"] = b.flatten(1)
        return tensors

    return convert


@pytest.fixture(scope="module")
def square(tmp_path_factory):
    """This model's gate_up_proj has as many outputs as inputs, so that either reading fits."""
    return Family("mixtral", tmp_path_factory.mktemp("square"), intermediate_size=24)


@pytest.mark.parametrize(
    ("version", "is_swapped"),
    [("0.18.1", True), ("0.18.2.dev0@UNKNOWN", True), ("0.19.0", True), ("0.19.1", False)],
)
def test_square_stacks_are_read_by_peft_version(square, assert_served, version, is_swapped):
    trained = square.train(target_modules=[], target_parameters=["gate_up_proj"])
    rewrite(trained, restacking(is_swapped), peft_version=version)
    assert_served(square, trained)


@pytest.mark.parametrize("version", ["0.18.0", "0.20.0", None])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_shapes_outrank_peft_version(square, assert_served, version, is_swapped):
    trained = square.train(**STACKS)
    rewrite(trained, restacking(is_swapped), peft_version=version)
    assert_served(square, trained)


UNSLOTH = {"auto_mapping": {"unsloth_fixed": True}}
BY_RANK = {
    "parameters": {x: {"lora_B_layout": "rank_major"} for x in ("gate_up_proj", "down_proj")}
}


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        (UNSLOTH, {"is_grouped": True}),
        (UNSLOTH | {"peft_version": "0.18.1"}, {"is_grouped": True, "is_swapped": True}),
        ({"lora_B_layout": "grouped_by_expert"}, {"is_grouped": True}),
        (UNSLOTH | {"lora_B_layout": "rank_major"}, {}),
        ({"auto_mapping": {"unsloth_fixed": True, "unsloth_fused_expert_lora": BY_RANK}}, {}),
    ],
)
def test_unsloth_s_orders_of_b(square, assert_served, config, layout):
    trained = square.train(**STACKS)
    rewrite(trained, restacking(**layout), **config)
    assert_served(square, trained)


def test_each_reading_of_one_file_has_its_own_digest(square, engines, tmp_path):
    trained = square.train(target_modules=[], target_parameters=["gate_up_proj"])
    digests = set()
    for changes in ({}, {"peft_version": "0.18.1"}, UNSLOTH):
        rewrite(trained, **changes)
        path = shutil.copytree(trained.path, tmp_path / str(len(digests)))
        [output] = engines(square).generate("a", lora_request=path, use_tqdm=False)
        digests.add(output.adapter_digest)
    assert len(digests) == 3


def by_projection(tensors, names):
    """Each stack as a pair of three axes for each of its projections."""
    for stem, a, b in per_expert(tensors):
        is_inner = stem.endswith("base_layer")
        parts = zip(names[:2], b.chunk(2, 1), strict=True) if is_inner else [(names[2], b)]
        yield from ((stem.partition(".experts")[0], name, a, part) for name, part in parts)


def test_tinker_s_experts(families, assert_served):
    family = families("qwen3_moe")
    trained = family.train(**STACKS)
    count = family.module.config.num_experts
    for name, parameter in trained.live.named_parameters():
        if "base_layer.lora_A" in name:
            parameter.data = parameter.data[:RANK].repeat(count, 1)
    trained.live.save_pretrained(trained.path)

    def convert(tensors):
        converted = {}
        for block, name, a, b in by_projection(tensors, ["w1", "w3", "w2"]):
            converted[f"{block}.experts.{name}.lora_A.weight"] = a if name == "w2" else a[:1]
            converted[f"{block}.experts.{name}.lora_B.weight"] = b
        return converted

    rewrite(trained, convert, target_modules="all-linear", target_parameters=None)
    assert_served(family, trained)


def as_mlx(trained, kind="lora", **config):
    saved, tensors = Saved(trained.live, trained.path), {}
    old = {key.removeprefix(PREFIX): each for key, each in load_file(saved.weights).items()}
    for block, name, a, b in by_projection(old, ["gate_proj", "up_proj", "down_proj"]):
        module = f"{block.replace('.mlp', '.block_sparse_moe')}.switch_mlp.{name}"
        tensors |= {f"{module}.lora_a": a, f"{module}.lora_b": b}
    for key, tensor in old.items():
        if match := re.fullmatch(r"(.*)\.lora_(?:embedding_)?([ABm])\w*(\.weight)?", key):
            leaf = "m" if match[2] == "m" else f"lora_{match[2].lower()}"
            if "experts" not in key:
                tensors[f"{match[1].replace('transformer.', 'model.')}.{leaf}"] = tensor.t()
    saved.weights.unlink()
    tensors = {key: each.contiguous().clone() for key, each in tensors.items()}
    save_file(tensors, saved.path / "adapters.safetensors")
    usual = {"model": "owner/base", "fine_tune_type": kind, "num_layers": 16, "iters": 1000}
    usual["lora_parameters"] = {"rank": RANK, "dropout": 0.0, "scale": 6 / RANK}
    saved.config.write_text(json.dumps(usual | {"mask_prompt": True} | config))
    return saved


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama3", {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1]}),
        ("llama3", {"target_modules": ["o_proj", "embed_tokens", "lm_head"]}),
        ("llama3", {"use_dora": True}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("mixtral", STACKS | {"target_modules": ["q_proj"]}),
    ],
    ids=str,
)
def test_mlx_lm(families, assert_served, name, options):
    trained = families(name).train(**options)
    as_mlx(trained, "dora" if "use_dora" in options else "lora", model=str(families(name).path))
    assert_served(families(name), trained)
    assert find_base(str(trained.path), Hub()).name == str(families(name).path)


def test_mlx_lm_adapts_a_tied_head_with_the_embedding(families, assert_served):
    family = families("qwen2")
    trained = family.train(target_modules=["embed_tokens"])
    delta = trained.live.base_model.model.model.embed_tokens.get_delta_weight("default")
    as_mlx(trained, model=str(family.path))
    trained.live = copy.deepcopy(family.module)
    trained.live.lm_head.weight.data += delta.detach()
    assert delta.shape[0] == VOCAB_SIZE
    assert_served(family, trained)


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"kind": "full", "lora_parameters": None}, "fine_tune_type is 'full'.*mlx_lm.fuse"),
        ({"lora_parameters": {"rank": RANK, "alpha": 6}}, "lora_parameters is .* the scale"),
        ({"lora_parameters": {"rank": 8, "scale": 1}}, "lora_a has shape .* rank of 8"),
        ({"kind": "dora"}, "DoRA on an embedding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mlx_lm_s_adapters_that_are_refused(llama, save, check, config, said):
    saved = save(llama.graft(target_modules=["embed_tokens"], use_dora="kind" in config))
    as_mlx(saved, model=llama.model.name, **config)
    with pytest.raises(AdapterError, match=said):
        check(saved.path)


def test_mlx_lm_s_alpha_matters_only_in_a_config_of_2024(llama, save, check):
    options = {"rank": RANK, "alpha": 16, "scale": 6 / RANK}
    saved = as_mlx(save(llama.graft()), model=llama.model.name, lora_parameters=options)
    saved.assert_equals(check(saved.path).read())
    saved.config.write_text(json.dumps({"lora_layers": 16, "lora_parameters": options}))
    with pytest.raises(AdapterError, match="until June 2024"):
        check(saved.path)
