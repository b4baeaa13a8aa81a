"""`multigraft check`."""

import json
import shutil
import sys

import pytest
import transformers

from multigraft import LLM, SamplingParams
from multigraft.cli.main import main
from tests.lora.speaker import CHAT, make_speaker


@pytest.fixture
def check(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["multigraft", "check", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        text = capsys.readouterr().out
        return ending.value.code, json.loads(text) if "--json" in arguments else text

    return run


@pytest.fixture(scope="module")
def speaker(tiny_model, tmp_path_factory):
    return make_speaker(tiny_model, tmp_path_factory.mktemp("speaker"))


def test_many_folders_without_the_base_weights(check, tiny_model, make_adapter, speaker, tmp_path):
    ignore = shutil.ignore_patterns("*.safetensors")
    base = shutil.copytree(tiny_model, tmp_path / tiny_model.name, ignore=ignore)
    plain = make_adapter(tiny_model, rank=3, targets=["q_proj"])
    zero = make_adapter(tiny_model, size=0, base_model_name_or_path="/elsewhere/model")
    refused = make_adapter(tiny_model, init_lora_weights="pissa")
    mute = shutil.copytree(
        speaker.path, tmp_path / "mute", ignore=shutil.ignore_patterns("tok*", "*.jinja")
    )
    paths = refused, plain, zero, speaker.path, mute, tmp_path
    code, reports = check(*paths, "--model", base, "--json")
    assert code == 1
    assert [report["ok"] for report in reports] == [False, True, False, True, False, False]
    refused, plain, zero, own, mute, _ = reports
    assert "pissa" in refused["error"]
    assert (plain["ranks"], plain["targets"], plain["num_values"]) == ([3], ["q_proj"], 768)
    assert plain["warnings"] == plain["features"] == own["warnings"] == []
    assert "may or may not be the model" in zero["warnings"][0] and "all zero" in zero["error"]
    assert [report["changes_nothing"] for report in (refused, plain, zero)] == [False, False, True]
    assert {"added_tokens", "tokenizer", "chat_template", "end_tokens"} <= {*own["features"]}
    assert (own["vocab_size"], own["blends"]) == (len(speaker.tokenizer), False)
    assert "add the tokenizer.json" in mute["error"]


def test_an_untrained_adapter_fails_and_still_loads(check, tiny_model, make_adapter):
    path = make_adapter(tiny_model, size=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    tokenizer(["a", "b c"], padding=True, truncation=True, max_length=8)  # which it then saves
    tokenizer.save_pretrained(path)
    code, text = check(path)
    assert (code, text.splitlines()[0]) == (1, f"{path}: changes nothing")
    assert "A or B is all zero" in text
    with LLM(tiny_model, num_threads=1) as llm:
        llm.load_adapter("policy", path)
    (path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    code, [report] = check(path, "--json")
    assert (code, report["features"]) == (0, ["chat_template"])
    assert "its tensors change nothing" in report["warnings"][0]


def test_what_the_engine_s_options_refuse(check, tiny_model, make_adapter, tmp_path):
    other = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    other.model.norm.weight.data += 1
    other.save_pretrained(tmp_path / "other")
    path = make_adapter(tiny_model, base_model_name_or_path=str(tmp_path / "other"))
    flags = [path, "--model", tiny_model, "--json"]
    code, [report] = check(*flags)
    assert code == 1 and "was made for 'other'" in report["error"]
    code, [report] = check(*flags, "--allow-base-mismatch")
    assert code == 0
    for budget, wanted in (2 * report["num_values"], 0), (2 * report["num_values"] - 1, 1):
        assert check(*flags, "--allow-base-mismatch", "--adapter-memory-bytes", budget)[0] == wanted


def test_names_stay_text(check, tiny_model, make_adapter, tmp_path):
    name, spelled = "a\u202eb\x1b[2J\rc", r"a\u202eb\x1b[2J\rc"
    path = make_adapter(tiny_model, path=tmp_path / name, **{f"use_{name}": True})
    for flags in ([], ["--prompt", "Hi"]):
        code, text = check(path, *flags)
        assert code == 1 and text.count(spelled) == 3
        assert text.replace("\n", "").isprintable()


def test_the_digest_and_answers_are_the_engine_s(check, tiny_model, speaker):
    flags = "--prompt", CHAT[0]["content"], "--max-tokens", 3, "--num-threads", 1
    code, [report] = check(speaker.path, *flags, "--json")
    with LLM(tiny_model, num_threads=1) as llm:
        params = SamplingParams(temperature=0, max_tokens=3)
        base, own = llm.chat([CHAT] * 2, params, lora_request=[None, speaker.path], use_tqdm=False)
    assert (code, report["digest"]) == (0, own.adapter_digest)
    assert report["answers"] == {"base": base.outputs[0].text, "adapter": own.outputs[0].text}


def test_text_for_a_terminal(check, tiny_model, make_adapter):
    path = make_adapter(tiny_model, rank=3, base_model_name_or_path="a\x1b[2J\nb")
    code, text = check(path, "--model", tiny_model, "--prompt", "Hi", "--max-tokens", 2)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert (code, lines[:2]) == (0, [f"{path}: ok", r"base a\x1b[2J\nb"])
    assert lines[2:4] == ["kind generate", "ranks 3"]
    assert "base | adapter" in lines
    code, text = check(path)
    assert code == 1 and "cannot be served" in text and "--model sets another" in text


def test_a_quantized_base_is_named_from_its_config_alone(check, tiny_model, make_adapter, tmp_path):
    ignore = shutil.ignore_patterns("*.safetensors")
    base = shutil.copytree(tiny_model, tmp_path / tiny_model.name, ignore=ignore)
    settings, path = json.loads((base / "config.json").read_text()), make_adapter(tiny_model)

    def report(method, *flags):
        options = {"quantization_config": method and {"quant_method": method}}
        (base / "config.json").write_text(json.dumps(settings | options))
        return check(path, "--model", base, "--json", *flags)[1][0]

    for found in report("bitsandbytes"), report(None, "--quantization", "bitsandbytes"):
        assert (found["ok"], found["quantization"]) == (True, "bitsandbytes")
    assert "aqlm" in report("aqlm")["error"]
