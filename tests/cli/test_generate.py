"""`multigraft generate` and `multigraft chat`."""

import io
import json
import os
import pty
import shutil
import subprocess
import sys

import pytest

from multigraft import LLM, SamplingParams
from multigraft.cli.main import main
from multigraft.cli.terminal import printable

pytestmark = pytest.mark.usefixtures("children_without_torch")
GREEDY = SamplingParams(temperature=0, max_tokens=4)
CUT = "warning: the answer was cut at token {}, by {}\n"


@pytest.fixture(scope="module")
def tiny(tiny_model):
    with LLM(tiny_model) as llm:
        yield llm


@pytest.fixture
def command(monkeypatch, capsys, tiny_model):
    """Runs a command in this process, and gives its output or its line of error."""

    def run(name, *args, stdin=b"", model=tiny_model):
        flags = ["--max-tokens", "4", *(["--model", model] if model else [])]
        monkeypatch.setattr(sys, "argv", ["multigraft", name, *map(str, [*flags, *args])])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code or capsys.readouterr().out

    return run


def reply(llm, *turns, adapter=None, system=None):
    messages = [{"role": "system", "content": system}] if system else []
    for index, text in enumerate(turns):
        messages.append({"role": ("user", "assistant")[index % 2], "content": text})
    return llm.chat(messages, GREEDY, lora_request=adapter, use_tqdm=False)[0].outputs[0].text


def program(*args, **options):
    return subprocess.run(
        [sys.executable, "-m", "multigraft", *args],
        capture_output=True,
        encoding="utf-8",
        **options,
    )


def test_the_default_model_answers_in_any_locale():
    prompts = ["What is the capital of France?", "Café\x1b[2J"]
    narrow = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = program("generate", *prompts, "--max-tokens", "10", env=narrow)
    assert (done.returncode, done.stderr) == (0, CUT.format(10, "--max-tokens"))  # of the second
    assert "Paris" in done.stdout
    assert r"== [base] Café\x1b[2J" in done.stdout


@pytest.mark.parametrize("name", ["generate", "chat"])
def test_an_answer_runs_until_the_context_ends(monkeypatch, capsys, tiny, tiny_model, name):
    flags = ["--model", str(tiny_model), "--max-model-len", "340", "--num-threads", "1"]
    monkeypatch.setattr(sys, "argv", ["multigraft", name, *flags])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi")))
    with pytest.raises(SystemExit):
        main()
    out, err = capsys.readouterr()
    chat = [{"role": "user", "content": "Hi"}]
    room = 340 - len(tiny.chat(chat, GREEDY)[0].prompt_token_ids)
    [wanted] = tiny.chat(chat, SamplingParams(temperature=0, max_tokens=room))[0].outputs
    assert len(wanted.token_ids) == room > 256
    assert out == printable(wanted.text) + "\n"
    assert err == CUT.format(room, "the context (--max-model-len)")


def test_raw(command, tiny):
    wanted = tiny.generate("Hi", GREEDY, use_tqdm=False)[0].outputs[0].text
    assert command("generate", "--raw", "Hi") == printable(wanted) + "\n"


def test_each_prompt_with_each_adapter_on_the_recorded_base(
    command, tiny, tiny_model, make_adapter
):
    a, b = (make_adapter(tiny_model, seed=seed) for seed in (1, 2))
    wanted = "".join(
        f"== [{adapter}] {prompt}\n{reply(tiny, prompt, adapter=adapter)}\n"
        for prompt in ("One", "Two")
        for adapter in (a, b)
    )
    assert command("generate", "One", "Two", "--adapter", a, "--adapter", b, model=None) == wanted


@pytest.mark.parametrize(
    "saved", ["Café\nA\u2028B\n", "\ufeffCafé \r\n\r\n \r\nA\u2028B", "Café\rA\u2028B\r"], ids=ascii
)
def test_each_line_of_standard_input_is_a_prompt(command, tiny, saved):
    wanted = "".join(f"== [base] {text}\n{reply(tiny, text)}\n" for text in ("Café", "A\u2028B"))
    assert command("generate", stdin=saved.encode()) == wanted


def test_json_lines_up_with_the_input(command, tiny):
    out = command("generate", "--json", "--system", "Be brief.", stdin=b"One\r\n \r\nTwo\r\n")
    assert [*map(json.loads, out.splitlines())] == [
        {"line": number, "prompt": text, "adapter": None}
        | {"text": reply(tiny, text, system="Be brief.") if text else None}
        | {"finish_reason": "length" if text else None}
        for number, text in enumerate(["One", "", "Two"], 1)
    ]


def test_chat_keeps_the_conversation(command, tiny, tiny_model, make_adapter):
    options = {"adapter": make_adapter(tiny_model), "system": "Be brief."}
    first = reply(tiny, "One", **options)
    wanted = [first, reply(tiny, "One", first, "Two", **options), reply(tiny, "Two", **options)]
    flags = [f"--{name}={value}" for name, value in options.items()]
    found = command("chat", *flags, stdin=b"\xef\xbb\xbfOne\r\n\r\nTwo\n/clear\nTwo")
    assert found == "".join(f"{text}\n" for text in wanted)


def test_chat_at_a_terminal_outlives_a_bad_turn(tiny, tiny_model):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"word " * 100 + b"\nHi\n\x04")
    flags = ["--model", tiny_model, "--max-model-len", "64", "--max-tokens", "4"]
    done = program("chat", *flags, stdin=terminal)
    os.close(keyboard)
    os.close(terminal)
    assert (done.returncode, done.stdout) == (0, f"> > {reply(tiny, 'Hi')}\n> ")
    line, cut = done.stderr.splitlines(keepends=True)
    assert "max_model_len" in line
    assert cut == CUT.format(4, "--max-tokens")


@pytest.mark.parametrize(
    ("args", "stdin", "named"),
    [
        (["generate"], b"\n \n", "no prompt"),
        (["generate"], "One\nCafé".encode("cp1252"), "line 2 of standard input has the byte 0xe9"),
        (["generate"], "One".encode("utf-16-le"), "0x00; expected plain text in UTF-8"),
        (["generate", "Hi", "--raw", "--system", "A"], b"", "cannot go with --raw"),
        (["generate", "Hi", "--api-key", "A"], b"", "`multigraft serve` has it"),
        (["generate", "--raw", ""], b"", "prompt is empty"),
        (["generate", "Hi", "--max-model-len", "8"], b"", "max_model_len"),
        (["generate", "Hi", "--max-tokens", "0"], b"", "max_tokens is 0"),
        (["generate", "Hi", "--dtype", "int3"], b"", "dtype"),
        (["generate", "Hi", "--model", "./absent"], b"", "'./absent' is not a folder"),
        (["chat", "--adapter", "./absent"], b"", "'./absent' is not a folder"),
        (["chat", "--temperature", "nan"], b"", "temperature"),
        (["chat", "--max-model-len", "8"], b"Hi", "max_model_len"),
    ],
)
def test_bad_input_gives_one_line(command, args, stdin, named):
    [line] = command(*args, stdin=stdin).splitlines()
    assert line.startswith("error: ")
    assert named in line


def test_a_model_without_a_template(command, tiny_model, tmp_path):
    folder = shutil.copytree(
        tiny_model, tmp_path / "model", ignore=lambda *_: ["chat_template.jinja"]
    )
    assert "--raw" in command("generate", "Hi", model=folder)
    assert "--raw" in command("chat", model=folder)


def test_a_recorded_base_that_is_gone(command, tiny_model, make_adapter):
    adapter = make_adapter(tiny_model, base_model_name_or_path="./absent")
    line = command("generate", "Hi", "--adapter", adapter, model=None)
    assert "./absent" in line
    assert "--model" in line


def test_warnings_and_errors_are_plain_lines(tiny_model, make_adapter, tmp_path):
    odd = make_adapter(tiny_model, path=tmp_path / "a\n\x1b[2J", base_model_name_or_path="other")
    broken = make_adapter(tiny_model)
    (broken / "adapter_config.json").write_text(json.dumps([]))
    done = program("generate", "Hi", "--model", tiny_model, "--adapter", odd, "--adapter", broken)
    assert (done.returncode, done.stdout) == (1, "")
    warning, error = done.stderr.splitlines()
    assert warning.startswith("warning: ")
    assert r"a \x1b[2J was made for 'other'" in warning
    assert error.startswith("error: ")
    assert "adapter_config.json" in error
