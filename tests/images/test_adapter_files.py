"""What an adapter's tensors for a tower become, and the digests and limits that they come under."""

import json
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import save_file

from multigraft.api.engine_config import EngineConfig
from multigraft.cli.check import _lines
from multigraft.errors import AdapterError
from multigraft.jobs.identity import Identity
from multigraft.lora.base_model.check import BaseModelId, is_same
from multigraft.lora.blend import check_images
from multigraft.lora.history.history import History
from multigraft.lora.history.pushed_files import stored_name
from multigraft.lora.inspect import Inspector
from multigraft.lora.peft.keys import PREFIX
from multigraft.lora.peft.plan import AdapterReader
from multigraft.lora.source.adapter_dir import LocalDir
from multigraft.lora.source.folder import check_folder, inspect_folder
from multigraft.lora.source.in_memory import copy_adapter
from multigraft.lora.versions import Versions
from multigraft.model.files.hub import Hub
from multigraft.model.load import open_model
from multigraft.model.program import projections
from multigraft.server.settings import ServerSettings

LAYER = "model.vision_tower.encoder.layers.0."
CONFIG = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 4}
TEXT, SEEING = "model.language_model.layers.0.mlp.up_proj", LAYER + "mlp.fc1"


@pytest.fixture(scope="module")
def models(image_model):
    return cache(lambda family: open_model(str(image_model(family)), Hub(), None, None))


@pytest.fixture
def model(models):
    return models("gemma3")


def values(*shape, start=0):
    """The same bits on every machine and release."""
    return ((np.arange(start, start + np.prod(shape)) % 13 - 6) / 64).astype("f4").reshape(shape)


def lora(model, modules=(TEXT, SEEING), rank=2):
    known = projections(model.program) | projections(model.vision.tower.ops)
    tensors = {}
    for name in modules:
        outputs, inputs = known[name.replace("language_model.", "")].weight.shape
        tensors[f"{name}.lora_A.weight"] = values(rank, inputs)
        tensors[f"{name}.lora_B.weight"] = values(outputs, rank, start=1)
    return tensors


def config_for(tensors, **options):
    targets = sorted({name.partition(".lora_")[0] for name in tensors if ".lora_" in name})
    return CONFIG | {"target_modules": targets} | options


def write(folder, tensors, **options):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({PREFIX + k: v for k, v in tensors.items()}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config_for(tensors, **options)))
    return folder


def held(model, tensors, max_rank=None, max_values=None, **options):
    source = config_for(tensors, **options), tensors
    return copy_adapter(AdapterReader(model, max_rank, max_values), "own", source, None).ref


PINNED = {
    "gemma3": (SEEING, "554722bc24aff2a6e7106a60e0a531fe29c2708f857e8434abb895b6d379f39c"),
    "gemma4": (
        LAYER + "mlp.up_proj.linear",
        "554722bc24aff2a6e7106a60e0a531fe29c2708f857e8434abb895b6d379f39c",
    ),
    "qwen3_5": (
        "model.visual.blocks.0.attn.qkv",
        "bab7d823f665c27ef4513e088e3af18a9d972ed1e0fc6573e19ca0c0684417bf",
    ),
}


@pytest.mark.parametrize("family", PINNED)
def test_a_digest_is_that_of_the_releases_that_left_towers_out(models, tmp_path, family):
    """Code that read no tower gave these values. Stored batch outputs and pins depend on them."""
    model, (module, digest) = models(family), PINNED[family]
    tensors = lora(model, [TEXT, module])
    folder = write(tmp_path, tensors, alpha_pattern={module: 3})
    for each in (model, model.without_vision("it is off")):
        assert inspect_folder(AdapterReader(each, None, None), folder).summary.digest == digest
    adapter = held(model, tensors).read()
    assert (adapter.digest, [*adapter.tower.modules]) == (digest, [module])


def test_a_scale_in_the_tower_tells_adapters_apart(model):
    one, other = (held(model, lora(model), alpha_pattern={"fc1": alpha}) for alpha in (4, 5))
    assert one.read().digest == other.read().digest
    assert one != other
    assert one.read().tower.digest != other.read().tower.digest
    alone = [held(model, lora(model, [SEEING]), lora_alpha=alpha).read() for alpha in (4, 5)]
    assert alone[0].digest != alone[1].digest
    assert (alone[0].modules, alone[0].tower.digest) == ({}, one.read().tower.digest)


def test_only_what_changes_the_tower_is_kept(model):
    idle = LAYER + "mlp.fc2"
    tensors = lora(model, [TEXT, SEEING, idle])
    tensors[f"{idle}.lora_B.weight"] *= 0
    tower = model.vision.tower
    norm = next(op for op in tower.ops if getattr(op, "centred", False))
    tensors |= {each.name: model.read(each) for each in (norm.weight, norm.bias, tower.table)}
    kept = held(model, tensors).read().tower
    assert kept.digest == held(model, lora(model)).read().tower.digest
    [delta] = kept.modules.values()
    assert delta.a.base is None
    assert delta.b.base is None
    tensors[f"{SEEING}.lora_B.weight"] *= 0
    assert held(model, tensors).read().tower is None


def test_plain_lora_reads_no_weight_of_the_tower(model):
    assert held(replace(model, read=None), lora(model)).read().tower


@pytest.mark.parametrize(
    "respell",
    [
        lambda name: name.replace("vision_tower.", "vision_tower.vision_model."),
        lambda name: name.replace("model.vision_tower.", "vision_tower.vision_model.").replace(
            "model.language_model.", "language_model.model."
        ),
        lambda name: name.replace(".0.", ".0._checkpoint_wrapped_module."),
        lambda name: name.replace(".weight", ".default.weight"),
    ],
    ids=["early transformers 5", "transformers 4", "wrapped", "state dict"],
)
def test_other_names(model, respell):
    tensors = lora(model)
    theirs = held(model, {respell(name): each for name, each in tensors.items()})
    assert theirs.read().tower.digest == held(model, tensors).read().tower.digest


def test_unsloth_names_gemma_4s_clipped_layers(models):
    model = models("gemma4")
    tensors = lora(model, [TEXT, LAYER + "mlp.up_proj.linear"])
    ref = held(model, tensors, target_modules=r".*\.0\.mlp\.up_proj", alpha_pattern={"up_proj": 6})
    assert [delta.scale for delta in ref.read().tower.modules.values()] == [3]


def test_modules_that_no_image_runs_are_unused(model, caplog):
    others = "model.vision_tower.head.mlp.fc1", "model.audio_tower.layers.0.q_proj"
    tensors = lora(model) | {f"{name}.lora_A.weight": values(2, 8) for name in others}
    ref = held(model, tensors)
    assert (ref.no_images, ref.features) == ("", {"vision", "unused_tensors"})
    assert "2 tensors" in caplog.text


@pytest.mark.parametrize(
    ("more", "options", "said"),
    [
        ({"model.visual.merger.linear_fc1.lora_A.weight": values(2, 8)}, {}, "fits no module"),
        ({LAYER + "mlp.fc2.lora_A.weight": values(2, 56)}, {}, "fc2.lora_B.weight is missing"),
        ({f"{SEEING}.lora_A.weight": values(2, 7)}, {}, r"has shape \(2, 7\)"),
        ({}, {"target_modules": [TEXT]}, "PEFT would ignore it"),
        ({}, {"alora_invocation_tokens": [5]}, "activated LoRA"),
    ],
)
def test_a_tensor_that_cannot_be_applied_refuses_images_and_not_text(model, more, options, said):
    ref = held(model, lora(model) | more, **options)
    assert [*ref.read().modules] == [TEXT.replace("language_model.", "")]
    with pytest.raises(AdapterError, match=f"cannot be used with images: .*{said}"):
        check_images(((ref, 1.0),))


def test_an_adapter_for_the_tower_alone_is_refused_if_that_cannot_be_applied(model):
    with pytest.raises(AdapterError, match="has shape"):
        held(model, lora(model, [SEEING]) | {f"{SEEING}.lora_A.weight": values(2, 7)})
    with pytest.raises(AdapterError, match="change no answer"):
        held(model.without_vision("it is off"), lora(model, [SEEING]))


def test_limits_that_only_the_tower_passes_leave_text(model):
    text, whole = held(model, lora(model, [TEXT])), held(model, lora(model))
    assert whole.num_values > text.num_values
    assert not held(model, lora(model), max_values=whole.num_values).no_images
    tight = held(model, lora(model), max_values=whole.num_values - 1)
    assert "adapter_memory_bytes" in tight.no_images
    assert (tight.num_values, tight.read().tower) == (text.num_values, None)
    tensors = lora(model, [TEXT]) | lora(model, [SEEING], rank=3)
    assert "max_lora_rank" in held(model, tensors, max_rank=2, rank_pattern={"fc1": 3}).no_images


def test_a_saved_norm_blends_for_text_alone(model):
    ref = held(model, lora(model) | {LAYER + "layer_norm1.weight": values(32)})
    assert ref.blends
    check_images(((ref, 1.0),))
    with pytest.raises(AdapterError, match="use it alone"):
        check_images(((ref, 0.5),))


def test_check_names_the_towers_modules(model, tmp_path, caplog):
    inspector = Inspector({"model": model.name})
    report = inspector.report(str(write(tmp_path / "both", lora(model))))
    assert (report.ok, report.warnings, caplog.text) == (True, [], "")
    assert {"  targets  up_proj", "  tower    fc1", "  features vision"} <= set(_lines(report))
    tensors = lora(model)
    tensors[f"{TEXT}.lora_B.weight"] *= 0
    assert inspector.report(str(write(tmp_path / "tower", tensors))).ok
    tensors[f"{SEEING}.lora_B.weight"] *= 0
    assert inspector.report(str(write(tmp_path / "neither", tensors))).changes_nothing
    report = inspector.report(str(write(tmp_path / "odd", lora(model), target_modules=[TEXT])))
    assert report.ok
    assert "cannot be used with images" in report.warnings[0]


def test_a_folders_own_image_settings(model, tmp_path):
    def ref():
        return check_folder(AdapterReader(model, None, None), tmp_path, None).ref

    write(tmp_path, lora(model))
    (own := tmp_path / "preprocessor_config.json").write_text('{"resample": 2}', "utf-8-sig")
    (whole := tmp_path / "processor_config.json").write_text('{"image_seq_length": 25}')
    assert ref().image_settings == {"resample": 2}
    own.write_text('{"resample"')
    assert "preprocessor_config.json is not a JSON object" in ref().no_images
    whole.write_text('{"image_processor": {"resample": 3}}')
    assert (ref().image_settings, ref().no_images) == ({"resample": 3}, "")


def test_a_push_that_differs_only_for_images(model, tmp_path):
    (root := tmp_path / "adapters").mkdir()
    base = Inspector({"model": model.name})._open(model.name, None)
    history = History(served := LocalDir(root), Versions(*base))

    def push(settings, **options):
        with served.storage.upload() as upload:
            write(upload.folder, lora(model), **options)
            (upload.folder / stored_name("preprocessor_config.json")).write_text(settings)
            return history.push("eyes", upload.id, 5)

    push("{}"), push("{}")
    assert len(history.versions("eyes")) == 1
    with pytest.raises(AdapterError, match="scales or modules of the vision tower"):
        push("{}", alpha_pattern={"fc1": 9})
    for settings in ('{"resample": 2}', "{"):
        with pytest.raises(AdapterError, match=r"image processor's settings.*another name"):
            push(settings)
    assert (root / "eyes" / "preprocessor_config.json").read_text() == "{}"


def test_a_batch_job_knows_what_an_adapter_does_to_images(model, tmp_path):
    def identity(**options):
        write(tmp_path / "eyes", lora(model), **options)
        job = Identity(EngineConfig(model=model.name), ServerSettings(adapter_dir=tmp_path))
        return job.adapter("eyes"), job.with_images(["eyes"])

    first, scaled = identity(), identity(alpha_pattern={"fc1": 9})
    assert identity() == first
    (tmp_path / "eyes" / "preprocessor_config.json").write_text('{"resample": 2}')
    for other in (scaled, identity()):
        assert other[0] == first[0]
        assert other[1] != first[1]


def test_smolvlm_is_known_by_its_weights(image_model, image_oracle, image_adapter, tmp_path):
    oracle = image_oracle("smolvlm")
    with oracle.applying(image_adapter("smolvlm")) as tuned:
        tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
    shutil.copytree(oracle.folder, tmp_path / "copy")
    base, merged, copy = (
        BaseModelId(str(path)) for path in (oracle.folder, tmp_path / "merged", tmp_path / "copy")
    )
    assert (is_same(merged, base, Hub()), is_same(copy, base, Hub())) == (False, True)
