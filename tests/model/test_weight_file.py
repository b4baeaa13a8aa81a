"""Whatever happens to the base's files after the start, an adapter's answer does not change."""

import os
import shutil

import peft
import pytest
import torch
from safetensors.torch import load, save
from transformers import AutoModelForCausalLM

from multigraft import LLM, SamplingParams
from multigraft.errors import AdapterError, ModelError
from multigraft.model.files.weight_file import WeightFile
from tests.model.small import small_model

# Each of these adapters reads the base's weights whenever it is loaded.
KINDS = {"dora": {"use_dora": True}, "saved": {"modules_to_save": ["o_proj"]}}


def other_weights(path):
    return save(
        {name: 2 * each for name, each in load(path.read_bytes()).items()}, {"format": "pt"}
    )


def by_rename(path, content=other_weights):
    path.with_name("new").write_bytes(content(path))
    path.with_name("new").replace(path)


def in_place_with_the_old_time(path):
    status = path.stat()
    path.write_bytes(other_weights(path))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size


CHANGES = [by_rename, in_place_with_the_old_time, lambda path: os.truncate(path, 99), os.unlink]
HARMLESS = [
    lambda path: path.chmod(0o640),
    lambda path: os.utime(path, (1, 1)),
    lambda path: by_rename(path, type(path).read_bytes),
]


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_that_is_loaded_again_after_the_base_changed(tmp_path, kind):
    base = small_model("qwen2", tmp_path / "base")
    path = base / "model.safetensors"
    original = path.read_bytes()
    for name, options in (kind, KINDS[kind]), ("plain", {}):
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options)
        torch.manual_seed(0)
        tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
        tuned.save_pretrained(tmp_path / name)
    options = {"num_threads": 1, "kv_cache_memory_bytes": 2**20, "enable_prefix_caching": False}
    with LLM(str(base), max_loras=1, max_cpu_loras=1, **options) as llm:

        def answer(adapter):
            params = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
            prompt = {"prompt_token_ids": [5, 90, 77]}
            [output] = llm.generate(prompt, params, lora_request=adapter, use_tqdm=False)
            return output.outputs[0].token_ids, output.outputs[0].cumulative_logprob

        wanted, bystander = answer(tmp_path / kind), answer(tmp_path / "plain")
        for change in HARMLESS:
            change(path)
            assert (answer(tmp_path / kind), answer(tmp_path / "plain")) == (wanted, bystander)
        for at, change in enumerate(CHANGES):
            change(path)
            # A failure is remembered for some seconds, so each case has a folder of its own.
            adapter = (
                shutil.copytree(tmp_path / kind, tmp_path / str(at)) if at else tmp_path / kind
            )
            with pytest.raises(AdapterError, match=r"and model\.safetensors has changed") as error:
                answer(adapter)
            assert str(base) not in str(error.value)
            assert answer(tmp_path / "plain") == bystander
            path.write_bytes(original)
        assert answer(shutil.copytree(tmp_path / kind, tmp_path / "restored")) == wanted


def test_bytes_that_were_never_read_need_an_untouched_file(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"ab")
    file = WeightFile(path)
    assert file.read(0, 1).tobytes() == b"a"
    by_rename(path, lambda _: b"ac")
    assert file.read(0, 1).tobytes() == b"a"
    with pytest.raises(ModelError, match="weights has changed"):
        file.read(1, 1)


@pytest.mark.parametrize("at", [0, 4095, 4096, 8192, -1])
def test_one_changed_bit_is_noticed(tmp_path, at):
    (path := tmp_path / "weights").write_bytes(data := bytearray(range(250)) * 40)
    file = WeightFile(path)
    assert file.read(0, len(data)).tobytes() == data
    data[at] ^= 128
    path.write_bytes(data)
    with pytest.raises(ModelError, match="weights has changed"):
        file.read(0, len(data))
