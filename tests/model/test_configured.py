"""The options that say how a model is quantized, and where its config is."""

import json
import shutil
from dataclasses import asdict, replace

import pytest
from transformers import BitsAndBytesConfig

from multigraft.api.engine_config import EngineConfig
from multigraft.api.options.quantization import METHODS
from multigraft.compat.arguments import EngineArgs, FlexibleArgumentParser
from multigraft.errors import InvalidRequestError, ModelError
from multigraft.jobs.identity import Identity
from multigraft.model.configured import open_configured, outline_configured
from multigraft.model.files.hub import Hub
from multigraft.model.quantized.schemes import find_scheme
from multigraft.server.settings import ServerSettings
from tests.model.quantized import bitsandbytes_files as files
from tests.model.quantized import written
from tests.model.quantized.bitsandbytes_files import QLORA


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return files.save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def nf4(base, tmp_path_factory):
    return files.save(files.quantize(base), tmp_path_factory.mktemp("nf4"))


def opened(model, **options):
    return open_configured(EngineConfig.from_options({"model": model} | options), Hub())


def setup(model, **options):
    config = EngineConfig.from_options({"model": model} | options)
    return Identity(config, ServerSettings()).setup


def test_every_way_to_ask_for_qloras_recipe_is_one(base, nf4):
    whole = BitsAndBytesConfig(**QLORA, bnb_4bit_compute_dtype="bfloat16")
    saved = json.loads((nf4 / "config.json").read_text())["quantization_config"]
    wanted = setup(base, quantization="bitsandbytes", qlora_adapter_name_or_path="any")
    assert setup(base) != wanted == setup(base, load_format="BitsAndBytes")
    for recipe in QLORA, json.dumps(QLORA), whole, whole.to_dict(), saved:
        assert setup(base, quantization_config=recipe) == wanted
    assert setup(base, quantization_config={"load_in_4bit": True}) not in (wanted, setup(base))


def test_the_recipe_survives_vllms_parser_and_a_copy():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    flags = ["-q", "bitsandbytes", "--quantization-config", '{"load_in_8bit": true}']
    config = EngineConfig.from_options(asdict(EngineArgs.from_cli_args(parser.parse_args(flags))))
    assert json.loads(replace(config).quantization_config)["load_in_8bit"] is True


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("nf4", "a BitsAndBytesConfig, or its fields"),
        ("[" * 10**5, "a BitsAndBytesConfig, or its fields"),
        ({"quant_type": "nf4"}, "'quant_type'; expected one of .*bnb_4bit_quant_type"),
        ({"quant_method": "awq"}, "quant_method is 'awq'"),
        ({"bnb_4bit_quant_type": "int4"}, "nf4, fp4"),
        ({"bnb_4bit_use_double_quant": "no"}, "bnb_4bit_use_double_quant"),
        ({"load_in_4bit": False}, "exactly one"),
        ({"load_in_4bit": True, "load_in_8bit": True}, "exactly one"),
        ({"llm_int8_skip_modules": ["("]}, "regular expression"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_recipe_is_refused(recipe, message):
    with pytest.raises(InvalidRequestError, match=message):
        EngineConfig(quantization_config=recipe)


def test_naming_a_checkpoints_own_scheme_changes_nothing(nf4, caplog):
    assert setup(nf4, quantization="bitsandbytes", load_format="bitsandbytes") == setup(nf4)
    assert not caplog.records
    assert setup(nf4, quantization_config={"load_in_8bit": True}) == setup(nf4)
    assert "already quantized" in caplog.text


@pytest.mark.parametrize(
    ("option", "name"),
    [("quantization", "awq_marlin"), ("load_format", "gguf")],
)
def test_another_scheme_is_refused(base, nf4, option, name):
    with pytest.raises(ModelError, match=f"{option} asks for {name}.* is not quantized.*int8"):
        opened(base, **{option: name})
    with pytest.raises(ModelError, match=f"{option} asks for {name}.* quantized with bitsandbytes"):
        opened(nf4, **{option: name})


def test_a_model_that_vllm_would_round_to_fp8_stays_as_it_is(base, nf4, caplog):
    assert setup(base, quantization="fp8", load_format="fastsafetensors") == setup(base)
    assert "quantization fp8 is not used" in caplog.text
    with pytest.raises(ModelError, match="quantized with bitsandbytes"):
        opened(nf4, quantization="fp8")


def test_each_of_vllms_names_is_of_a_scheme_that_is_read(tmp_path):
    for method in {each for methods in METHODS.values() for each in methods} - {"gguf"}:
        assert find_scheme({"quantization_config": {"quant_method": method}}, tmp_path)[0] == method


def test_floats_under_a_leftover_quantization_config_are_served_or_quantized(base, tmp_path):
    with files.edited_copy(base, tmp_path):
        pass
    assert not opened(tmp_path).quantized
    assert opened(tmp_path, quantization="bitsandbytes").quantized


def test_a_jobs_model_digest_covers_a_side_config_only_if_it_is_read(base, tmp_path):
    packed, digests = written.gptq(tmp_path).quantized, []
    written.edit_config(packed, quantization_config=None)
    for folder in packed, shutil.copytree(base, tmp_path / "merged"):
        for version in "gptq", "gptq_v2":
            options = {"bits": 4, "group_size": 32, "checkpoint_format": version}
            (folder / "quantize_config.json").write_text(json.dumps(options))
            digests.append(setup(folder)["model"])
    assert digests[0] != digests[1] and digests[2] == digests[3] == setup(base)["model"]


def test_another_config_replaces_the_models(base, tmp_path):
    config = json.loads((base / "config.json").read_text()) | {"max_position_embeddings": 77}
    (file := tmp_path / "config.json").write_text(json.dumps(config))
    for path in tmp_path, file:
        assert opened(base, hf_config_path=path).spec.max_positions == 77
        outline = outline_configured(EngineConfig(base, hf_config_path=path), Hub())
        assert outline.spec.max_positions == 77
    assert setup(base) != setup(base, hf_config_path=file) == setup(base, hf_config_path=tmp_path)
    with pytest.raises(ModelError, match=r"has no other\.json"):
        opened(base, hf_config_path=tmp_path / "other.json")
