"""Classifiers, embedders and activated LoRAs as PEFT saves them, and as people change them."""

import json
import shutil
import sys

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from multigraft import LLM, PoolingParams, SamplingParams
from multigraft.cli.main import main
from multigraft.entrypoints.rollouts.files import folder_contents, live_contents
from multigraft.errors import AdapterError, InvalidRequestError
from multigraft.lora.history.pushed_files import stored_name
from multigraft.lora.inspect import Inspector
from multigraft.lora.peft.plan import AdapterReader
from multigraft.lora.source.adapter_dir import LocalDir
from multigraft.lora.source.poolers import Poolers
from multigraft.utils.deferred import run
from tests.model.mock_hub import mock_hub
from tests.model.small import small_model
from tests.pooling import making
from tests.pooling.files import add_mean_and_dense

TOKENS, INVOCATION = list(range(20, 40)), [7, 8]
LABELS = ["bug", "billing", "other"]
CONFIG, WEIGHTS, HEAD = "adapter_config.json", "adapter_model.safetensors", "base_model.model.score"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return small_model("qwen3", tmp_path_factory.mktemp("base") / "qwen3")


@pytest.fixture(scope="module")
def llm(base):
    with LLM(base, dtype="float32", num_threads=1, max_model_len=64) as engine:
        yield engine


@pytest.fixture(scope="module")
def report(base):
    inspector = Inspector({"model": str(base)})
    return lambda path: inspector.report(str(path))


@pytest.fixture(scope="module")
def router(base, tmp_path_factory):
    return making.classifier(base, tmp_path_factory.mktemp("router"), LABELS)


@pytest.fixture(scope="module")
def embedder(base, tmp_path_factory):
    return making.embedder(base, tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def judge(base, tmp_path_factory):
    return making.activated(base, tmp_path_factory.mktemp("judge"), INVOCATION, lora_bias=True)


@pytest.fixture
def copy(router, tmp_path):
    return shutil.copytree(router.path, tmp_path / "copy")


def pooled(llm, adapter, tokens=TOKENS, use_activation=False):
    params = PoolingParams(use_activation=use_activation)
    [output] = llm.encode({"prompt_token_ids": tokens}, params, lora_request=adapter)
    return np.asarray(output.outputs.data)


def assert_close(found, expected):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, atol=1e-3)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    save_file(change(load_file(folder / WEIGHTS)), folder / "new")
    (folder / "new").replace(folder / WEIGHTS)
    (folder / CONFIG).touch()


def without_head(tensors):
    return {name: tensor for name, tensor in tensors.items() if HEAD not in name}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum()


@pytest.mark.parametrize(
    ("labels", "problem_type", "activation"),
    [
        (4, None, softmax),
        (2, "multi_label_classification", sigmoid),
        (2, "regression", np.asarray),
        (1, "multi_label_classification", sigmoid),
        (1, None, np.asarray),
    ],
)
def test_the_activation_follows_the_problem(llm, base, tmp_path, labels, problem_type, activation):
    made = making.classifier(base, tmp_path, labels, problem_type=problem_type)
    assert_close(pooled(llm, tmp_path, use_activation=None), activation(made(TOKENS)))
    if labels == 1:
        assert_close(pooled(llm, tmp_path, use_activation=True), sigmoid(made(TOKENS)))


def test_a_token_classifier_with_a_bias(llm, base, tmp_path):
    made = making.token_classifier(base, tmp_path, 5)
    assert_close(pooled(llm, tmp_path), made(TOKENS))


@pytest.mark.parametrize("trained", ["", ".modules_to_save", ".modules_to_save.default"])
def test_each_spelling_of_the_head(llm, router, copy, trained):
    def respell(tensors):
        head = tensors.pop(f"{HEAD}.weight")
        return tensors | {f"{HEAD}{trained}.weight": head, f"{HEAD}.original_module.weight": -head}

    edit_tensors(copy, respell)
    edit(copy / CONFIG, task_type="CAUSAL_LM")  # as a reward model's often is
    assert_close(pooled(llm, copy), router(TOKENS))


def test_a_saved_head_that_also_has_lora(llm, router, copy):
    """all-linear once covered the head, and PEFT then saved both copies of that layer."""
    weight = load_file(copy / WEIGHTS)[f"{HEAD}.weight"]
    a, b = torch.randn(4, weight.shape[1]), torch.randn(3, 4)
    layer = {"base_layer.weight": weight - 2 * b @ a, "lora_A.weight": a, "lora_B.weight": b}
    copies = {"": 1, ".modules_to_save": 1, ".original_module": -1}
    head = {f"{HEAD}{c}.{k}": sign * x for c, sign in copies.items() for k, x in layer.items()}
    edit_tensors(copy, lambda tensors: without_head(tensors) | head)
    assert_close(pooled(llm, copy), router(TOKENS))


def test_adapters_over_a_whole_classifier(base, tmp_path, report):
    whole = shutil.copytree(base, tmp_path / "whole")
    making.load(base, "SEQ_CLS", id2label=dict(enumerate(LABELS))).save_pretrained(whole)
    on_head = {"target_modules": ["q_proj", "score"], "use_dora": True}
    kept = making.adapt(making.load(whole, "SEQ_CLS"), tmp_path / "kept", None)
    changed = making.adapt(making.load(whole, "SEQ_CLS"), tmp_path / "lora", None, **on_head)
    kept.model.base_model.model.score.lora_B.default.weight.data.zero_()
    edit_tensors(kept.path, without_head)
    edit(kept.path / CONFIG, exclude_modules=["score"])
    replaced = making.classifier(base, tmp_path / "replaced", 2)
    options = {"dtype": "float32", "num_threads": 1, "max_model_len": 64}
    with LLM(whole, allow_base_mismatch=True, **options) as llm:
        for made in (kept, changed, replaced):
            assert_close(pooled(llm, made.path), made(TOKENS))
    assert Inspector({"model": str(whole)}).report(str(changed.path)).labels == LABELS
    assert "its head was not saved" in report(changed.path).error


def test_the_pad_token_comes_from_the_config_and_then_the_tokenizer(llm, base, router, copy):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(copy)
    padded = [*TOKENS, tokenizer.pad_token_id]
    edit(copy / "config.json", pad_token_id=None)
    assert_close(pooled(llm, copy, padded), router(TOKENS))
    edit(copy / "config.json", pad_token_id=TOKENS[-1])
    assert_close(pooled(llm, copy), router(TOKENS[:-1]))
    assert_close(pooled(llm, copy, padded), router(padded))


def test_a_classifier_that_adds_a_token_needs_no_lm_head(llm, base, tmp_path):
    model = making.load(base, "SEQ_CLS")
    model.resize_token_embeddings((added := model.config.vocab_size) + 1, mean_resizing=False)
    made = making.adapt(model, tmp_path, "SEQ_CLS", modules_to_save=["embed_tokens"])
    assert_close(pooled(llm, tmp_path, [added, *TOKENS]), made([added, *TOKENS]))


def test_an_embedder_writes_text_only_if_it_is_named_for_a_causal_lm(llm, base, embedder, tmp_path):
    assert_close(pooled(llm, embedder.path, use_activation=None), embedder.embedding(TOKENS))
    with pytest.raises(InvalidRequestError, match="/v1/embeddings"):
        llm.generate("a", lora_request=embedder.path)
    making.adapt(making.load(base, "CAUSAL_LM"), tmp_path, "FEATURE_EXTRACTION")
    assert llm.generate("a", SamplingParams(max_tokens=1), lora_request=tmp_path)


def test_a_live_model_and_a_state_dict(llm, report, router):
    llm.load_adapter("live", router.model)
    state = peft.get_peft_model_state_dict(router.model)
    llm.load_adapter("pair", (router.model.peft_config["default"], state))
    listed = run(llm.engine.served_adapters())
    assert listed["live"].pooler.labels == tuple(LABELS)
    assert listed["live"].digest == report(router.path).digest != listed["pair"].digest
    for name in ("live", "pair"):
        assert_close(pooled(llm, name), router(TOKENS))
        llm.unload_adapter(name)


def test_the_hub_and_a_push_carry_the_files(llm, report, router, embedder, tmp_path):
    folder = shutil.copytree(embedder.path, tmp_path / "sentence")
    weight = add_mean_and_dense(folder, embedder(TOKENS).shape[1])
    assert_close(pooled(llm, folder), np.tanh(weight @ embedder(TOKENS).mean(0)))
    pushes = [(path, folder_contents(str(path), None)) for path in (folder, router.path)]
    pushes.append(
        (
            router.path,
            live_contents(router.model, None, router.model.config.vocab_size, frozenset()),
        )
    )
    with mock_hub(tmp_path / "cache") as hub:
        for number, (path, contents) in enumerate(pushes):
            for file in contents.files:
                target = tmp_path / str(number) / stored_name(file.name)
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(b"".join(file.chunks()))
            hub.push(name := f"someone/adapter{number}", tmp_path / str(number))
            assert report(name).digest == report(path).digest is not None


def test_the_digest_covers_what_changes_an_output(report, copy, embedder, judge, tmp_path):
    sentence = shutil.copytree(embedder.path, tmp_path / "sentence")
    activated = shutil.copytree(judge.path, tmp_path / "activated")
    digests = [report(each).digest for each in (copy, sentence, activated)]
    add_mean_and_dense(sentence, embedder(TOKENS).shape[1])
    digests.append(report(sentence).digest)
    for folder, name, changes in [
        (copy, "config.json", {"problem_type": "regression"}),
        (copy, "config.json", {"pad_token_id": 5}),
        (copy, "config.json", {"id2label": dict(enumerate("abc"))}),
        (copy, CONFIG, {"task_type": "TOKEN_CLS"}),
        (sentence, "1_Pooling/config.json", {"pooling_mode": "max"}),
        (sentence, "2_Dense/config.json", {"activation_function": "torch.nn.ReLU"}),
        (activated, CONFIG, {"alora_invocation_tokens": [7]}),
        (activated, CONFIG, {"alora_invocation_tokens": None}),
    ]:
        edit(folder / name, **changes)
        digests.append(report(folder).digest)
    assert len({*digests} - {None}) == len(digests)


def test_check_gives_an_embedders_digest_over_a_base_that_only_pools(base, report, embedder):
    with LLM(base, runner="pooling", num_threads=1, max_model_len=64) as llm:
        [output] = llm.embed([TOKENS], lora_request=embedder.path)
    assert output.adapter_digest == report(embedder.path).digest


def test_a_chat_adapter_keeps_its_digest_beside_a_stray_config(report, base, tmp_path):
    name = "base_model.model.model.layers.0.self_attn.q_proj"
    outputs, inputs = load_file(base / "model.safetensors")[f"{name[17:]}.weight"].shape
    a, b = torch.ones(1, inputs), torch.ones(outputs, 1)
    save_file({f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}, tmp_path / WEIGHTS)
    config = {"peft_type": "LORA", "r": 1, "target_modules": ["layers.0.self_attn.q_proj"]}
    (tmp_path / CONFIG).write_text(json.dumps(config))
    (tmp_path / "config.json").symlink_to(tmp_path / "gone")
    # Stored batch outputs hold this value, which e5a7203 gave.
    assert (
        report(tmp_path).digest
        == "bf4a5eef3d8236153bab77ee5c6e2755e4913d498485741280acf83c036362a9"
    )


def test_a_listing_has_the_kinds_of_folders_that_nobody_has_used(llm, copy, embedder, judge):
    for name, made in {"embedder": embedder, "judge": judge}.items():
        shutil.copytree(made.path, copy.with_name(name))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llm.engine._registry.table, "adapter_dir", LocalDir(copy.parent))
        listed = run(llm.engine.served_adapters())
    poolers = {name: each.pooler for name, each in listed.items()}
    assert poolers.pop("judge") is None
    assert {name: (each.purpose, each.labels) for name, each in poolers.items()} == {
        "copy": ("classify", tuple(LABELS)),
        "embedder": ("embed", ()),
    }


def test_a_head_serves_only_alone_and_counts_against_the_budget(llm, report, router, embedder):
    with pytest.raises(AdapterError, match=r"uses classifier.*alone, at strength 1"):
        pooled(llm, {str(router.path): 0.5})
    head = load_file(router.path / WEIGHTS)[f"{HEAD}.weight"]
    assert report(router.path).num_values >= report(embedder.path).num_values + head.numel()


def test_a_config_as_windows_saves_it(report, router, copy):
    text = (copy / "config.json").read_text()
    (copy / "config.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert report(copy).digest == report(router.path).digest


def with_head(**tensors):
    named = {f"{HEAD}.{name.replace('_0', '0.')}": each for name, each in tensors.items()}
    return lambda folder: edit_tensors(folder, lambda old: without_head(old) | named)


def link_out(folder):
    (folder / "config.json").rename(folder.parent / "outside.json")
    (folder / "config.json").symlink_to(folder.parent / "outside.json")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (with_head(), "its head was not saved"),
        (with_head(weight=torch.ones(3, 5)), r"has shape \(3, 5\).*another model"),
        (with_head(weight=torch.ones(0)), "gather the weights"),
        (with_head(_0weight=torch.ones(3, 5)), "one linear layer"),
        (lambda x: edit(x / "config.json", id2label={"0": "a"}), "the head has 3 outputs"),
        (lambda x: edit(x / "config.json", num_labels=2), "the head has 3 outputs"),
        (lambda x: edit(x / "config.json", problem_type="ranking"), "problem_type is 'ranking'"),
        (lambda x: (x / "config.json").write_text('{"id2'), "config.json is not valid JSON"),
        (lambda x: (x / "config.json").rename(x / "config (1).json"), r"config \(1\).json"),
        (link_out, "config.json: it links to a file outside"),
        (lambda x: edit(x / CONFIG, invocation_string="<x>"), "IBM's alora package"),
        (lambda x: edit(x / CONFIG, alora_invocation_tokens=[1]), "PEFT never activates"),
    ],
)
def test_damage_is_refused_by_name(llm, copy, damage, message):
    damage(copy)
    (copy / CONFIG).touch()
    with pytest.raises(AdapterError, match=message):
        pooled(llm, copy)


@pytest.mark.parametrize(
    "tokens", [TOKENS, [*TOKENS, *INVOCATION, 9], [*INVOCATION, *TOKENS, *INVOCATION, 9, 10]]
)
def test_an_activated_lora_equals_peft(llm, judge, tokens):
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    [output] = llm.generate({"prompt_token_ids": tokens}, params, lora_request=judge.path)
    found = [row[x].logprob for row, x in zip(output.prompt_logprobs[1:], tokens[1:], strict=True)]
    expected = torch.tensor(judge(tokens)).log_softmax(-1)[range(len(found)), tokens[1:]]
    assert_close(found, expected.numpy())


@pytest.mark.parametrize(
    ("options", "feature"),
    [
        ({"modules_to_save": ["norm"]}, "modules_to_save, norms"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"bias": "all"}, "bias"),
        ({"target_modules": ["embed_tokens", "q_proj"]}, "embedding"),
    ],
)
def test_what_would_apply_before_the_invocation(report, base, tmp_path, options, feature):
    making.adapt(making.load(base, "CAUSAL_LM"), tmp_path, "CAUSAL_LM", **options)
    edit(tmp_path / CONFIG, alora_invocation_tokens=INVOCATION)
    assert f"is an activated LoRA and uses {feature}" in report(tmp_path).error


def test_check_compares_an_activated_loras_copy_of_the_embeddings(llm, report, judge, tmp_path):
    judge.model.save_pretrained(tmp_path, save_embedding_layers=True)
    assert not report(tmp_path).error
    edit_tensors(tmp_path, lambda x: {k: v + ("embed_tokens" in k) for k, v in x.items()})
    assert "changes the weight of model.embed_tokens" in report(tmp_path).error
    with pytest.raises(AdapterError, match=r"changes the weight of model\.embed_tokens"):
        llm.generate("a", lora_request=tmp_path)


def test_check_warns_of_a_softmax_that_no_config_chose(report, copy):
    assert not report(copy).warnings
    (copy / "config.json").unlink()
    [warning] = report(copy).warnings
    assert "problem_type" in warning


def test_a_refused_classifier_is_not_listed_as_writing_text(llm, copy):
    edit(copy / "config.json", id2label={"0": "one of three"})
    assert Poolers(AdapterReader(llm.engine.model, None, None)).of(copy).kind == "classify"


def test_check_shows_each_kind(base, router, embedder, judge, monkeypatch, capsys):
    paths = [str(each.path) for each in (router, embedder, judge)]
    flags = ["--model", str(base), "--prompt", "hello", "--max-tokens", "1", "--num-threads", "1"]
    monkeypatch.setattr(sys, "argv", ["multigraft", "check", *paths, *flags, "--max-model-len=64"])
    with pytest.raises(SystemExit) as end:
        main()
    first, *_ = shown = " ".join(capsys.readouterr().out.split()).split(": ok")[1:]
    assert not end.value.code
    assert "kind classify labels bug, billing, other pooling LAST, softmax" in first
    assert first.count("billing") == 2  # with its score
    assert "kind embed pooling LAST, normalize" in shown[1]
    assert "kind generate from the invocation" in shown[2]
    assert "tokens [7, 8]" in shown[2]
