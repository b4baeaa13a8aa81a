"""Whether the base that an adapter records is the model that is served."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch

from multigraft.entrypoints.base_model import chosen_model
from multigraft.errors import AdapterError
from multigraft.lora.base_model.check import BaseCheck, BaseModelId, is_same
from multigraft.model.files.hub import Hub
from multigraft.model.load import open_model
from tests.lora.blocking import BlockingRegistry

LLAMA, QWEN = "meta-llama/Llama-3.1-8B-Instruct", "Qwen/Qwen2.5-7B"
NEMOTRON = "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"


@pytest.fixture
def hub(tmp_path):
    return Hub(str(tmp_path / "cache"))


@pytest.fixture
def tuned(llama, tmp_path):
    """The base with a small adapter merged into it, in a folder of the same name."""
    folder = tmp_path / "tuned" / llama.model.name.rpartition("/")[2]
    llama.graft(target_modules=["o_proj"]).merge_and_unload().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_5_moe", {"target_modules": ["q_proj"]}),  # which its last layer lacks
        ("nemotron_h", {"target_modules": [], "target_parameters": ["experts.up_proj"]}),
        ("gemma4", {"target_modules": ["k_proj"]}),
    ],
)
def test_a_merge_into_one_kind_of_module_makes_another_model(
    families, hub, tmp_path, name, options
):
    family = families(name)
    family.train(**options).live.merge_and_unload().save_pretrained(tmp_path / "merged")
    copy.deepcopy(family.module).bfloat16().save_pretrained(tmp_path / "rounded")
    base, merged, rounded = (
        BaseModelId(str(path)) for path in (family.path, tmp_path / "merged", tmp_path / "rounded")
    )
    assert (is_same(merged, base, hub), is_same(rounded, base, hub)) == (False, True)


def cache(hub, folder, repository, branch):
    root = Path(hub.download_dir, f"models--{repository.replace('/', '--')}")
    commit = branch.encode().hex().ljust(40, "0")
    shutil.copytree(folder, root / "snapshots" / commit)
    (root / "refs").mkdir(exist_ok=True)
    (root / "refs" / branch).write_text(commit)


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        (LLAMA, "unsloth/meta-llama-3.1-8b-instruct-unsloth-bnb-4bit", True),
        (LLAMA, "NousResearch/Meta-Llama-3.1-8B-Instruct", True),
        (LLAMA, "RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w4a16", True),
        (LLAMA, "mlx-community/Llama-3.1-8B-Instruct-bf16", True),
        (LLAMA, "C:\\models\\Llama-3.1-8B-Instruct\\", True),
        (QWEN, "/c/hub/models--Qwen--Qwen2.5-7B/snapshots/1f", True),
        (QWEN, "/modelscope/Qwen/Qwen2___5-7B", True),
        (QWEN, "Qwen/Qwen2.5-7B-GPTQ-Int4", True),
        (LLAMA, "bartowski/Meta-Llama-3.1-8B-Instruct-GGUF:Q4_K_M", True),
        (LLAMA, "mradermacher/Llama-3.1-8B-Instruct-i1-GGUF:IQ1_S", True),
        (LLAMA, "unsloth/Llama-3.1-8B-Instruct-GGUF/Llama-3.1-8B-Instruct-UD-TQ1_0.gguf", True),
        (LLAMA, "/models/Llama-3.1-8B-Instruct.BF16-00001-of-00002.gguf", True),
        (QWEN, "Qwen/Qwen2.5-7B-Instruct-GGUF:Q4_K_M", False),
        (QWEN, "/models/qwen2.5-7b-instruct-q4_k_m.gguf", False),
        (QWEN, "/models/model.gguf", None),
        ("meta-llama/Llama-2-7b-hf", "TheBloke/Llama-2-7B-fp16", True),
        ("mistralai/Mistral-7B-v0.1", "unsloth/mistral-7b-bnb-4bit", True),
        ("TinyLlama/TinyLlama-1.1B-Chat-v1.0", "unsloth/tinyllama-chat", True),
        (LLAMA, "RichardErkhov/meta-llama_-_Llama-3.1-8B-Instruct-4bits", True),
        (LLAMA, "togethercomputer/Meta-Llama-3.1-8B-Instruct-Reference", True),
        (LLAMA, "someone/Llama-3_1-Instruct-8B", True),
        ("meta-llama/Llama-2-7b-chat-hf", "Trelis/Llama-2-7b-chat-hf-sharded-bf16-5GB", True),
        ("meta-llama/Llama-2-7b-chat-hf", "someone/Llama-2-7b-4bit-chat", True),
        ("meta-llama/Llama-2-7b-hf", "modelscope/Llama-2-7b-ms", True),
        ("google/gemma-3-4b-it", "mlx-community/gemma-3-4b-it-qat-4bit", True),
        ("google/gemma-3-4b-it", "mlx-community/gemma-3-text-4b-it-4bit", True),
        ("google/gemma-2b-it", "mlx-community/quantized-gemma-2b-it", True),
        ("Qwen/Qwen3-8B", "someone/Qwen_Qwen3-8B-AWQ", True),
        ("upstage/SOLAR-10.7B-v1.0", "unsloth/solar-10.7b-bnb-4bit", True),
        ("owner/tiny-model", "unsloth/tiny-model", True),
        ("gpt2", "openai-community/gpt2", True),
        ("HuggingFaceTB/SmolVLM-Instruct", "unsloth/SmolVLM-Instruct-bnb-4bit", True),
        ("HuggingFaceTB/SmolVLM-Instruct", "HuggingFaceTB/SmolVLM-Base", False),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", "/models/SmolVLM-500M-Instruct", False),
        ("HuggingFaceM4/Idefics3-8B-Llama3", "/models/idefics3-8b-llama3-instruct", None),
        ("openai/gpt-oss-20b", "unsloth/gpt-oss-20b-BF16", True),
        ("lmsys/gpt-oss-20b-bf16", "unsloth/gpt-oss-20b-unsloth-bnb-4bit", True),
        ("lmsys/gpt-oss-20b-bf16", "mlx-community/gpt-oss-20b-MXFP4-Q8", True),
        ("google/gemma-4-E4B-it", "unsloth/gemma-4-E4B-it-UD-MLX-4bit", True),
        (NEMOTRON, "unsloth/Nemotron-3-Nano-30B-A3B", True),
        (NEMOTRON, "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-Base-BF16", False),
        ("google/gemma-4-E4B-it", "/models/gemma-4-E2B-it", False),
        ("Qwen/Qwen3.5-27B", "/models/Qwen3.6-27B", False),
        ("LiquidAI/LFM2.5-350M", "/models/LFM2.5-350M-instruct", None),
        (LLAMA, "meta-llama/Llama-3.1-8B", False),
        (LLAMA, "unsloth/llama-3-8b-Instruct-bnb-4bit", False),
        (QWEN, "Qwen/Qwen2.5-Coder-7B", False),
        (QWEN, "/c/hub/models--Qwen--Qwen2-7B/snapshots/1f", False),
        (QWEN, "/models/Qwen2.5-7B-Instruct", False),
        ("Qwen/Qwen3-8B", "Qwen/Qwen3-8B-Base", False),
        ("mistralai/Mistral-7B-v0.3", "unsloth/mistral-7b", False),
        ("Qwen/Qwen3-8B", "/models/Qwen3-8B-Base", False),
        ("google/gemma-3-4b-it", "/models/gemma-3-4b-pt", False),
        ("meta-llama/Llama-2-7b-hf", "someone/Llama-2-7b-4bit-chat", False),
        ("mosaicml/mpt-7b-chat", "mosaicml/mpt-7b-instruct", False),
        ("mistralai/Mistral-7B-v0.3", "/models/Mistral-7B-Instruct-v0.3", False),
        ("mistralai/Mistral-7B-v0.3", "/models/Mistral-7B-v0.1", False),
        ("unsloth/llama-3-8b-Instruct-bnb-4bit", "/models/Llama-3.1-8B-Instruct", False),
        ("mistralai/Mistral-7B-v0.3", "/models/mistral-7b", None),
        (QWEN, "/models/qwen2.5-7b-base", None),
        (LLAMA, "/models/llama3-8b-instruct", None),
        (LLAMA, "/models/llama-3.1-8b-chat", None),
        (LLAMA, "llama3/8b-instruct", None),
        (LLAMA, "workspace/llama3", None),
        ("gpt2", "gpt2_saved", None),
        ("/sft/checkpoint-500", "/dpo/checkpoint-500", None),
        ("Qwen/Qwen3-8B", "/models/qwen3-8b-instruct", None),
        (LLAMA, "/models/llama-3.1-8b", None),
        (LLAMA, "/workspace/model", None),
        (LLAMA, "models/llama", None),
        (LLAMA, "base_model", None),
        (LLAMA, "a\0b" * 1000, None),
    ],
    ids=lambda value: str(value)[:40].replace("\0", ""),
)
def test_by_name(hub, one, other, same):
    assert (
        is_same(BaseModelId(one), BaseModelId(other), hub)
        is is_same(BaseModelId(other), BaseModelId(one), hub)
        is same
    )


def test_by_weights(llama, tuned, hub, tmp_path):
    base = BaseModelId(llama.model.name)
    assert is_same(BaseModelId(tuned), base, hub) is False
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        folder = tmp_path / f"renamed-{dtype}"
        copy.deepcopy(llama.module).to(dtype).save_pretrained(folder, max_shard_size="8KB")
        assert is_same(BaseModelId(str(folder)), base, hub) is True
    quantized = shutil.copytree(tuned, tmp_path / "small")
    config = json.loads((quantized / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes"}
    (quantized / "config.json").write_text(json.dumps(config))
    assert is_same(BaseModelId(str(quantized)), base, hub) is None
    assert is_same(BaseModelId(shutil.copytree(tuned, f"{tuned}-dequantized")), base, hub) is True


def test_the_loaded_model_counts_whatever_its_folder_holds_now(llama, tuned, hub, tmp_path):
    folder = shutil.copytree(llama.model.name, tmp_path / "served")
    served, opened = BaseModelId(str(folder)), open_model(str(folder), hub, None, None)
    original, other = BaseModelId(llama.model.name), BaseModelId(tuned)
    assert [is_same(each, served, hub, opened) for each in (original, other)] == [True, False]
    shutil.copytree(tuned, folder, dirs_exist_ok=True)
    assert [is_same(each, served, hub, opened) for each in (original, other)] == [None, None]


def test_by_the_weights_in_the_cache(llama, tuned, hub):
    cache(hub, llama.model.name, "owner/first", "main")
    cache(hub, llama.model.name, "company/second", "main")
    cache(hub, tuned, "owner/first", "v2")
    first = BaseModelId("owner/first")
    assert is_same(first, BaseModelId("company/second"), hub) is True
    assert is_same(first, BaseModelId(llama.model.name), hub) is True
    assert is_same(first, BaseModelId(tuned), hub) is False
    assert is_same(first, BaseModelId("owner/first", "v2"), hub) is False
    assert is_same(first, BaseModelId("owner/first", "v3"), hub) is None


def test_another_base_is_refused_unless_it_is_allowed(llama, saved, tuned, registry, hub):
    saved.edit_config(base_model_name_or_path=tuned)
    saved.live.peft_config["default"].base_model_name_or_path = tuned
    check = BaseCheck(BaseModelId(llama.model.name), hub, allows_mismatch=True)
    lenient = BlockingRegistry(llama.model, hub, None, base_check=check)
    for source in (saved.path, saved.live):
        with pytest.raises(AdapterError, match=r"was made for.*allow_base_mismatch") as caught:
            registry.load("x", source)
        assert tuned not in str(caught.value)
        lenient.load("x", source)
    with pytest.raises(AdapterError, match="was made for"):
        registry.resolve(saved.path)


def test_a_base_that_cannot_be_compared_is_served_and_logged_once(saved, save, check, caplog):
    for _ in range(2):
        (each := save(saved.live)).edit_config(base_model_name_or_path="/elsewhere/model")
        check(each.path)
    check(saved.path)
    [record] = [record for record in caplog.records if record.name == "multigraft"]
    assert "made for 'model'" in record.getMessage()


@pytest.fixture
def choose(tmp_path, hub):
    """The options of a command without a model, which no order of the adapters may change."""

    def run(adapters, options):
        with chosen_model({"download_dir": hub.download_dir} | options, adapters) as chosen:
            return chosen["model"], chosen.get("revision")

    def choose(*bases, **options):
        adapters = []
        for number, base in enumerate(bases):
            name, _, revision = base.partition("@")
            (folder := tmp_path / f"adapter{number}").mkdir(exist_ok=True)
            config = {"base_model_name_or_path": name, "revision": revision or None}
            (folder / "adapter_config.json").write_text(json.dumps(config | {"peft_type": "LORA"}))
            adapters.append(str(folder))
        assert run(adapters, options) == run(adapters[::-1], options)
        return run(adapters, options)

    return choose


def test_without_a_model_the_adapters_must_agree(choose, llama, tuned):
    mirrors = "unsloth/Qwen2.5-7B", "aaa/Qwen2.5-7B-AWQ", "/elsewhere/model", ""
    assert choose(*mirrors, QWEN) == (QWEN, None)
    nf4 = "unsloth/Qwen2.5-7B-bnb-4bit"
    assert choose(nf4) == choose(nf4, "mlx-community/Qwen2.5-7B-4bit") == (nf4, None)
    for root, slash in (("/root/hub", "/"), ("C:\\hub", "\\")):
        snapshot = slash.join([root, "models--Qwen--Qwen2.5-7B", "snapshots", "1f"])
        assert choose(snapshot, QWEN) == (QWEN, None)
        assert choose(snapshot, "unsloth/Qwen2.5-7B-bnb-4bit") == (QWEN, "1f")
    assert choose(f"{QWEN}@v2", f"{QWEN}@v2") == (QWEN, "v2")
    assert choose(f"{QWEN}@v2", QWEN, revision="v3") == (QWEN, "v3")
    assert choose(f"{QWEN}@v2", LLAMA, model="mine") == ("mine", None)
    for bases in [(QWEN, LLAMA), (f"{QWEN}@v2", QWEN), (llama.model.name, tuned), (tuned, QWEN)]:
        with pytest.raises(AdapterError, match=r"adapter\d was made for.*adapter\d for.*--model"):
            choose(*bases)
