"""Going on with an output."""

import asyncio
import errno
import os
import shutil
import tracemalloc
from pathlib import Path

import pytest

from multigraft.api.engine_config import EngineConfig
from multigraft.errors import MultigraftError
from multigraft.jobs import index
from multigraft.jobs.identity import Identity
from multigraft.server.flags import read_settings
from multigraft.server.settings import ServerSettings
from tests.jobs.rig import essence, read, request, write
from tests.text.tokenizer_files.test_tekken import save as save_tekken


def test_it_goes_on_from_any_byte(bench, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # Hundreds of them take seconds.
    write(bench.source, [request("a"), b"{", request("b")])
    bench.run()
    whole, wanted = bench.target.read_bytes(), essence(bench.target)
    for size in range(len(whole) + 1):
        bench.target.write_bytes(whole[:size])
        assert bench.run() == [["a", "b"], ["b"], ["b"], []][whole[: size + 1].count(b"\n")]
        assert essence(bench.target) == wanted


def test_each_id_is_answered_once_and_each_bad_line_by_its_number(bench):
    odd = "\ud800\x00"
    lines = [request("a"), b"", request("a", prompt="Other"), request(None), request(odd)]
    write(bench.source, [*lines, request("b") | {"url": "/"}, request(odd)])
    assert bench.run() == ["a", odd]
    found = [(line["custom_id"], (line["error"] or {}).get("line")) for line in read(bench.target)]
    assert found == [("a", None), (None, 3), (None, 4), (odd, None), ("b", 6), (None, 7)]
    assert (
        "line 3: line 1 already has the custom_id 'a'" in read(bench.target)[1]["error"]["message"]
    )
    before = bench.target.read_bytes()
    assert (bench.run(), bench.target.read_bytes()) == ([], before)


def test_an_integer_id_comes_back_as_an_integer(bench):
    write(bench.source, [*map(request, [0, "0", -(2**70), 0]), request(1) | {"url": "/"}])
    assert bench.run() == ["0", "0", str(-(2**70))]
    assert [line["custom_id"] for line in read(bench.target)] == [0, "0", -(2**70), None, 1]
    before = bench.target.read_bytes()
    assert (bench.run(), bench.target.read_bytes()) == ([], before)


def test_a_retry_redoes_only_the_failures(bench):
    bench.failing = {"b"}
    bench.run()
    a, b, c = read(bench.target)
    assert (b["response"]["status_code"], b["error"]["message"]) == (500, "line 2: it broke")
    bench.failing = set()
    bench.target.chmod(0o640)
    assert (bench.run(), bench.run(retry=True)) == ([], ["b"])
    assert read(bench.target)[::2] == [a, c]
    assert [line["error"] for line in read(bench.target)] == [None] * 3
    assert bench.target.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("size", [0, 5, 400, None], ids="a draft of {}".format)
def test_a_retry_that_was_killed(bench, size):
    bench.failing = {"b"}
    bench.run()
    bench.failing = set()
    if size is None:
        with bench.open(retry=True):  # The failures are gone, and nothing is redone yet.
            pass
    else:
        bench.draft.write_bytes(bench.target.read_bytes()[:size])
    assert bench.run(retry=size is not None) == ["b"]
    assert [line["custom_id"] for line in read(bench.target)] == [*"abc"]
    assert not bench.draft.exists()


@pytest.mark.parametrize("retry", [False, True])
def test_lines_may_be_mended_added_and_moved(bench, retry):
    write(bench.source, [request("a"), b"{", request("c") | {"url": 1}, request("a"), b"["])
    bench.run()
    write(bench.source, [*map(request, "zbcda"), b"", b"["])
    assert bench.run(retry) == [*"zbcd"]
    lines = read(bench.target)
    assert [line["custom_id"] for line in lines] == [*"zbcda", None]
    assert [line["error"]["line"] for line in lines if line["error"]] == [7]


def test_an_answer_must_match_its_line(bench):
    bench.run()
    whole = bench.target.read_bytes()
    bench.target.write_bytes(whole * 2)
    bench.refuses("line 4 of .* 'a', and so does an earlier one")
    bench.target.write_bytes(whole[:-9])
    write(bench.source, map(request, "ac"))
    bench.refuses("line 2 of .* 'b', and .* has no such line")
    write(bench.source, [request("a", max_tokens=4), request("b")])
    bench.refuses("'a', and line 1 of .* has changed")
    bench.target.write_bytes(whole.splitlines(keepends=True)[1])
    assert bench.run() == ["a"]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"notes", "not written by"),
        (b'{\n  "notes": 1\n}\n', "not written by"),
        (b'{"id": "batch_req_1", "custom_id": "a", "error": null}\n', "not written by"),
        (b'{"multigraft": {"format": 2}}\n', "format 2"),
        (b'{"multigraft": {"format": 1}}\n', "damaged"),
        (b'{"multigraft": \x00\n' * 2, "line 1 of .* damaged.* delete that line"),
        (b'{"multigraft": {}}\r' * 2, "several answers with no newline"),
        (b'{"multigraft": {"format": 1},}\n', "damaged"),
        ('{"multigraft": {}}'.encode("utf-16"), "is in utf-16; save it in UTF-8"),
    ],
)
def test_a_file_that_it_did_not_write_is_left_alone(bench, content, reason):
    bench.target.write_bytes(content)
    bench.refuses(reason)


def test_so_are_added_text_a_file_in_the_drafts_place_and_the_input(bench):
    bench.run()
    bench.target.write_bytes(bench.target.read_bytes() + b"notes")
    bench.refuses("line 4 of .* not written by")
    bench.target.unlink()
    bench.target.symlink_to(bench.source)
    bench.refuses("is the input")
    bench.target.unlink()
    bench.target.touch()
    bench.draft.write_text("notes")
    bench.refuses("rewrite was not written by")
    assert bench.draft.read_text() == "notes"


def test_so_is_a_file_that_takes_the_outputs_place(bench):
    with pytest.raises(MultigraftError, match="replaced"), bench.open() as job:
        write(bench.draft, [b"notes"]).replace(bench.target)
        job.finish()
    assert bench.target.read_text() == "notes\n"


@pytest.mark.parametrize("which", ["source", "target"])
def test_a_pipe_is_refused_without_waiting(bench, tmp_path, which):
    os.mkfifo(tmp_path / "pipe")
    setattr(bench, which, tmp_path / "pipe")
    with pytest.raises(MultigraftError, match="pipe is not a regular file"):
        bench.run()


def test_one_run_at_a_time_even_after_a_rewrite(bench):
    bench.failing = {"b"}
    bench.run()
    for retry in (False, True):
        with bench.open(retry):
            bench.refuses("another run")


@pytest.mark.parametrize("call", ["write", "fsync"])
def test_a_full_disk_loses_nothing(bench, monkeypatch, call):
    write(bench.source, [request("a"), b"{"])  # They end out of order, so a rewrite follows.
    real_write = os.write

    def full(fd, data=b""):
        if len(data) > 20:
            return real_write(fd, data[:-20])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(MultigraftError, match="No space left"):
        patch.setattr(os, call, full)
        bench.run()
    assert bench.target.stat().st_size and not bench.draft.exists()
    assert bench.run() == (["a"] if call == "write" else [])
    assert [line["custom_id"] for line in read(bench.target)] == ["a", None]


def test_lines_are_grouped_by_model_within_a_window(bench, monkeypatch):
    monkeypatch.setattr(index, "WINDOW", 4)
    write(bench.source, map(request, "abcdefg", "xyxyyxy"))
    assert bench.run() == [*"acbdegf"]
    assert [line["custom_id"] for line in read(bench.target)] == [*"abcdefg"]


@pytest.mark.parametrize("room", [0, 1, 3])
def test_a_full_queue_fails_no_line(bench, room):
    write(bench.source, map(request, "abcdefghijkl"))
    inside = []

    async def post(url, data):
        if len(inside) == room:
            return 503, b"busy"
        inside.append(data)
        await asyncio.sleep(0.001)
        inside.remove(data)
        return await bench.post(url, data)

    if room:
        assert sorted(bench.run(post=post)) == [*"abcdefghijkl"]
    else:
        with pytest.raises(MultigraftError, match="503"):
            bench.run(post=post)
    assert [line["error"] for line in read(bench.target)] == [None] * (12 if room else 0)


def test_memory_does_not_grow_with_the_lines(bench, monkeypatch):
    def peak(count):
        write(bench.source, (request(f"{n:0200}") for n in range(count)))
        bench.target.unlink(missing_ok=True)
        tracemalloc.start()
        for _ in range(2):
            bench.run(post=post)
        _, size = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size

    async def post(url, data):
        return 200, b"{}"

    monkeypatch.setattr(index, "WINDOW", 32)
    assert peak(200) > peak(2000) - 1800 * 30  # less than one object for each line


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"dtype": "float32"}, "dtype has changed from the default to float32"),
        ({"quantization": "int8"}, "quantization"),
        ({"quantization": "bitsandbytes"}, "quantization_config has changed from the default.*nf4"),
        ({"seed": 0}, "seed"),
        ({"chat_template": "{{ messages }}"}, "chat_template"),
        ("model.safetensors", "the model"),
        ("generation_config.json", "the model"),
        ("chat_template.jinja", "the tokenizer"),
    ],
    ids=str,
)
def test_a_changed_model_is_refused(bench, tiny_model, tmp_path, change, named):
    bench.run()
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    bench.identity = Identity(EngineConfig(model=copy, max_model_len=99), ServerSettings())
    assert bench.run() == []
    options = dict(change) if isinstance(change, dict) else {}
    if not options:
        Path(copy, change).write_bytes(Path(copy, change).read_bytes()[:-1] + b" ")
    settings = ServerSettings(chat_template=options.pop("chat_template", None))
    bench.identity = Identity(EngineConfig(model=copy, **options), settings)
    bench.refuses(named)


@pytest.mark.parametrize(
    "option",
    [
        {"default_chat_template_kwargs": '{"mood": ["calm"]}'},
        {"chat_template_content_format": "openai"},
        {"exclude_tools_when_tool_choice_none": True},
        {"response_role": "model"},
        {"return_tokens_as_token_ids": True},
    ],
    ids=str,
)
def test_a_changed_chat_option_is_refused(bench, tiny_model, option):
    usual, config = bench.identity, EngineConfig(model=tiny_model)
    bench.identity = Identity(config, read_settings(**option))
    bench.run()
    bench.identity = Identity(config, read_settings(**option, trust_request_chat_template=True))
    assert bench.run() == []
    bench.identity = usual
    bench.refuses(f"the {next(iter(option))} has changed")


def test_a_changed_tekken_is_refused(bench, tiny_model, tmp_path):
    (folder := tmp_path / "tekken").mkdir()
    config = EngineConfig(model=tiny_model, tokenizer=save_tekken(folder))
    bench.identity = Identity(config, ServerSettings())
    bench.run()
    digest = bench.identity.setup["vocabulary"]
    save_tekken(folder, size=1258)
    bench.identity = Identity(config, ServerSettings())
    bench.refuses("the vocabulary has changed")
    # The first release stored no such digest, and its outputs go on.
    bench.target.write_text(bench.target.read_text().replace(f',"vocabulary":"{digest}"', ""))
    assert bench.run() == []
