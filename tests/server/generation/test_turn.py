"""Which parsers a chat gets, from its template and the flags."""

from contextlib import closing

import pytest

from multigraft.api.engine_config import EngineConfig
from multigraft.engine.engine import Engine
from multigraft.errors import InvalidRequestError
from multigraft.server.generation.turn import ChatTurn
from multigraft.server.openai.bodies import ChatBody
from multigraft.server.settings import ServerSettings
from multigraft.text.tool_calls.formats import CALL_FORMATS, OutputFormats
from multigraft.text.vocabulary import Vocabulary
from tests.text.tool_calls.test_parser import parts

PLAIN = "{{ tools }}{{ messages[0].content }}"
HERMES, XML = (PLAIN + f"<tool_call>{w}" for w in ("arguments", "<function=<parameter=\n<think>"))
ANSWER = "Hm.</think><tool_call><function=f></function></tool_call>"


@pytest.fixture(scope="module")
def engine(tiny_model):
    with closing(Engine(EngineConfig(model=str(tiny_model), num_threads=1))) as engine:
        yield engine


def turn(engine, template, own=None, calls=None, splits=False, strict=False, **fields):
    """`template` is the flag's, and `own` an adapter's."""
    tools = [{"type": "function", "function": {"name": "f", "strict": strict}}]
    body = ChatBody(messages=[{"role": "user", "content": "Q"}], tools=tools, **fields)
    settings = ServerSettings(chat_template=template, formats=OutputFormats(calls))
    tokenizer = engine.tokenizer.with_template(own)
    vocabulary = Vocabulary(tokenizer, tokenizer.size, frozenset(), has_own_template=bool(own))
    chat = ChatTurn(body, engine, settings, splits)
    return chat.checked_params(vocabulary), chat.reader(chat.chat.render(vocabulary))


@pytest.mark.parametrize(
    ("template", "own", "flag", "has_call"),
    [
        (XML, None, None, True),
        (HERMES, None, None, False),
        (HERMES, XML, None, True),
        (XML, HERMES, None, False),
        (PLAIN, HERMES, "qwen3_xml", True),
    ],
)
def test_the_flag_or_the_chat_s_template_picks_the_parser(engine, template, own, flag, has_call):
    _, reader = turn(engine, template, own, CALL_FORMATS.get(flag))
    assert bool(parts(reader.whole(ANSWER))[2]) == has_call


def test_a_template_that_matches_no_parser_has_no_auto(engine):
    with pytest.raises(InvalidRequestError, match=r"matches no tool parser.*--tool-call-parser"):
        turn(engine, PLAIN)
    assert turn(engine, PLAIN, tool_choice="required")[0].structured_outputs


@pytest.mark.parametrize(
    ("fields", "text", "reasoning"),
    [
        ({}, ANSWER, "Hm."),
        ({"strict": True}, ANSWER, "Hm."),
        ({"tool_choice": "required"}, '[{"name": "f", "arguments": {}}]', ""),
        ({"response_format": {"type": "json_object"}}, ANSWER.removeprefix("Hm.</think>"), ""),
    ],
)
def test_splitting_the_reasoning_changes_no_token(engine, fields, text, reasoning):
    (params, reader), (same, splitter) = (turn(engine, XML, splits=s, **fields) for s in (0, 1))
    assert params == same
    assert parts(splitter.whole(text)) == (reasoning, "", [("f", "{}")])
    assert parts(reader.whole(text)) == ("", reasoning and "Hm.</think>", [("f", "{}")])
