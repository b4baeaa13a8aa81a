import json
import logging
import threading
from importlib import metadata

import pytest

from multigraft import LLM, SamplingParams
from multigraft.errors import InvalidRequestError
from multigraft.server.flags import read_settings
from multigraft.server.settings import ServerSettings
from multigraft.server.telemetry.logs.format import ServerFormatter, as_json_lines
from multigraft.text.chat.renderer import template_failure
from multigraft.utils import checks
from multigraft.utils.redaction import redact


@pytest.mark.parametrize("log_format", ["text", "json"])
@pytest.mark.parametrize("logs_prompts", [False, True])
def test_a_traceback_has_messages_only_where_prompts_are_logged(log_format, logs_prompts):
    text = "a prompt\x1b".upper()
    try:
        try:
            raise KeyError(text)
        except KeyError as error:
            error.add_note(text)
            raise ExceptionGroup(text, [ValueError(text)]) from error
    except ExceptionGroup as group:
        failure = type(group), group, group.__traceback__
    record = logging.LogRecord("asyncio", logging.ERROR, "", 0, f"Failed\n{text}", (), failure)
    settings = ServerSettings(log_format=log_format, logs_prompts=logs_prompts)
    line = ServerFormatter(settings).format(record)
    assert ("A PROMPT" in line) == logs_prompts
    assert all(word in line for word in ("KeyError", "ValueError", __file__))
    assert "\x1b" not in line
    assert log_format == "text" or json.loads(line)["level"] == "error"


def test_what_bypasses_logging_becomes_objects():
    own = b'{"time":"now"}\n'
    *wrapped, kept = as_json_lines(b'10%\r20%\n\nerror: "\xff\n' + own).splitlines(keepends=True)
    assert [json.loads(line)["message"] for line in wrapped] == ["10%", "20%", '"\ufffd']
    assert kept == own


@pytest.mark.parametrize("value", ["user", "; expected a finite number ", "it's", 4111111111111111])
def test_a_reason_is_the_same_whatever_was_sent(value):
    with pytest.raises(InvalidRequestError) as raised:
        checks.number("temperature", value, 0, 2)
    assert redact(str(raised.value)) == "temperature...; expected a finite number..."


def test_a_template_keeps_its_usual_refusals_and_no_size_that_it_quotes():
    def reason(message):
        return redact(str(template_failure("TemplateError", message)))

    assert "(TemplateError: ... roles must alternate" in reason("Conversation roles must alternate")
    for prompt in ("731 tokens", "the prompt has 731 tokens", '"user"'):
        assert "731" not in reason(prompt)
        assert "user" not in reason(prompt)


def test_a_reason_has_a_path_up_to_a_key_of_the_client():
    assert redact("messages[1].role zq7") == "messages[1].role..."
    assert redact("messages.0.zqmark.role: ") == "messages.0..."


def test_bad_flags_are_refused_at_the_start(monkeypatch):
    with pytest.raises(InvalidRequestError, match="one of text, json"):
        read_settings(log_format="xml")
    with pytest.raises(InvalidRequestError, match="must be like") as raised:
        read_settings(otlp_traces_endpoint="http://me:secret@127.0.0.1")
    assert "secret" not in str(raised.value)
    monkeypatch.setattr(metadata.Distribution, "discover", lambda **_: iter(()))
    with pytest.raises(InvalidRequestError, match=r"pip install 'multigraft\[otel\]'"):
        read_settings(otlp_traces_endpoint="127.0.0.1:4317")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    with pytest.raises(InvalidRequestError, match="OTEL_EXPORTER_OTLP_PROTOCOL is"):
        read_settings(otlp_traces_endpoint="127.0.0.1:4317")


def test_python_logs_adapters_only_if_asked_and_not_on_the_engine_thread(
    tiny_model, make_adapter, caplog
):
    first, second = (make_adapter(tiny_model, seed=seed) for seed in range(2))
    threads, logger = [], logging.getLogger("multigraft.adapters")
    handler = logging.Handler()
    handler.emit = lambda _: threads.append(threading.current_thread().name)
    logger.addHandler(handler)
    try:
        with LLM(tiny_model, device="cpu", num_threads=1, max_cpu_loras=1) as llm:
            llm.generate("a", SamplingParams(max_tokens=1), lora_request=first)
            assert threads == []
            with caplog.at_level(logging.INFO, logger.name):
                llm.generate("a", SamplingParams(max_tokens=1), lora_request=second)
    finally:
        logger.removeHandler(handler)
    assert [each.fields["event"] for each in caplog.records] == ["eviction", "load"]
    assert threads == ["multigraft-loader"] * 2


def test_a_closing_engine_writes_its_last_lines(tiny_model, make_adapter, caplog):
    caplog.set_level(logging.INFO, "multigraft.adapters")
    with LLM(tiny_model, device="cpu", num_threads=1) as llm:
        llm.load_adapter("a", make_adapter(tiny_model))
        llm.generate("a", SamplingParams(max_tokens=1), lora_request="a")
        llm.unload_adapter("a")
        assert llm.stats().adapter_bytes_used == 0
    assert caplog.records[-1].fields["event"] == "eviction"
