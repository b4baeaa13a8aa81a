"""Which base the commands choose, and what they do with another base's adapter."""

import gc
import sys

import pytest
import torch
import transformers

from multigraft.cli.main import main
from multigraft.server.http.transport.run import Server
from tests.jobs.rig import read, request, write
from tests.model.mock_hub import mock_hub
from tests.model.quantized import bitsandbytes_files
from tests.text.small_tokenizer import small_tokenizer


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Two models of one shape."""
    config = transformers.LlamaConfig(
        vocab_size=259,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,
    )
    folders = [tmp_path_factory.mktemp(name) for name in ("first", "second")]
    for seed, folder in enumerate(folders):
        torch.manual_seed(seed)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        small_tokenizer().save_pretrained(folder)
    return folders


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs it in this process, and gives its status and all that it said."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["multigraft", *map(str, arguments), "--num-threads", "1"])
        with pytest.raises(SystemExit) as ending:
            main()
        return int(bool(ending.value.code)), capsys.readouterr().out + str(ending.value.code or "")

    return run


def test_a_folder_with_the_adapters_of_two_bases(command, twins, make_adapter, tmp_path):
    for name, model in zip("ab", twins, strict=True):
        make_adapter(model, path=tmp_path / "adapters" / name)
    write(tmp_path / "in", [request(name, model=name, prompt="Hi") for name in "ab"])
    batch = "batch", "-i", tmp_path / "in", "-o", tmp_path / "out"
    batch += "--adapter-dir", tmp_path / "adapters"
    status, said = command(*batch)
    assert status and "a was made for 'first" in said and "b for 'second" in said

    status, said = command(*batch, "--model", twins[0])
    assert status and "1 of 2 lines failed" in said and "--allow-base-mismatch" in said
    assert not command(*batch, "--model", twins[0], "--retry-failed", "--allow-base-mismatch")[0]
    assert [line["response"]["status_code"] for line in read(tmp_path / "out")] == [200, 200]

    check = "check", tmp_path / "adapters/b", "--model", twins[0]
    status, said = command(*check)
    assert status and "was made for 'second" in said
    assert not command(*check, "--allow-base-mismatch")[0]


def test_serve_starts_with_another_base_s_adapter_only_if_allowed(
    command, twins, make_adapter, monkeypatch
):
    monkeypatch.setattr(gc, "disable", lambda: None)
    monkeypatch.setattr(Server, "run_until_signal", lambda *_: None)
    flags = twins[0], "--port", 0, "--lora-modules", f"b={make_adapter(twins[1])}"
    status, said = command("serve", *flags)
    assert status and "was made for 'second" in said
    assert not command("serve", "--allow-base-mismatch", *flags)[0]


def test_the_recorded_revision_is_served(command, twins, make_adapter, tmp_path):
    adapter = make_adapter(twins[1], base_model_name_or_path="owner/name", revision="v2")
    generate = "generate", "Hi", "--raw", "--max-tokens", 8, "--adapter", adapter
    with mock_hub(tmp_path / "cache") as hub:
        hub.push("owner/name", twins[0])
        hub.push("owner/name", twins[1], "v2")
        status, answer = command(*generate)
        assert (status, answer) == (0, command(*generate, "--model", twins[1])[1])
        status, said = command(*generate, "--model", "owner/name")
        assert status and "was made for 'owner/name' at 'v2'" in said
        assert command(*generate, "--model", "owner/name", "--allow-base-mismatch")[1] != answer


def test_each_command_serves_the_quantized_base_that_an_adapter_records(
    command, twins, make_adapter, tmp_path, monkeypatch
):
    bitsandbytes_files.quantize(twins[0]).save_pretrained(small := tmp_path / "small")
    small_tokenizer().save_pretrained(small)
    adapter = make_adapter(twins[0], base_model_name_or_path=str(small))
    generate = "generate", "--raw", "Hi", "--adapter", adapter, "--temperature", 0
    generate += "--max-tokens", 30
    status, recorded = command(*generate)
    assert not status
    at_load = "--model", twins[0], "-q", "bitsandbytes", "--load-format", "bitsandbytes"
    assert command(*generate, *at_load) == (0, recorded) != command(*generate, "--model", twins[0])
    assert "asks for awq" in command(*generate, "-q", "awq")[1]

    write(tmp_path / "in", [request("1", model="a", prompt="Hi")])
    files = "-i", tmp_path / "in", "-o", tmp_path / "out"
    assert not command("batch", *files, "--lora-modules", f"a={adapter}")[0]
    monkeypatch.setattr(gc, "disable", lambda: None)
    monkeypatch.setattr(Server, "run_until_signal", lambda *_: None)
    assert not command("serve", "--port", 0, "--lora-modules", f"a={adapter}")[0]
    assert not command("check", adapter)[0]
    assert "made for 'small'" in command("check", adapter, "--model", twins[1])[1]
