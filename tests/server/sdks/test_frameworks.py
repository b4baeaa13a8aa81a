"""Agent frameworks on SmolLM2, told only the server's address. The last test stops the engine."""

import asyncio
import json
from pathlib import Path
from typing import Literal

import agents
import litellm
import pydantic_ai
import pytest
from pydantic import BaseModel

from tests.conftest import SMOLLM
from tests.server.rig import rigged

TEMPLATE = Path(__file__).parents[3] / "examples" / "hermes.jinja"
QUESTION = "What is the weather in Oslo?"
City = Literal["Lima", "Oslo", "Tokyo"]


class Place(BaseModel):
    city: City


def get_weather(city: City) -> str:
    """Get the weather in a city."""
    sky = {"Lima": "cloudy", "Oslo": "snowing", "Tokyo": "sunny"}[city]
    return f"It is {sky} in {city}."


@pytest.fixture(scope="module")
def rig():
    flags = ("--chat-template", TEMPLATE, "--max-model-len", 512)
    with (
        rigged(SMOLLM, *flags, HF_HUB_OFFLINE="0") as rig,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("OPENAI_BASE_URL", f"{rig.server.url}/v1")
        patch.setenv("OPENAI_API_KEY", "none")
        yield rig


@pytest.fixture(scope="module")
def run(rig):
    """The SDKs keep their connections, which belong to one event loop."""
    with asyncio.Runner() as runner:
        yield runner.run


def weather_agent():
    # This model never learned to call tools. The SDK goes back to auto after the first call.
    settings = agents.ModelSettings(tool_choice="get_weather", temperature=0, max_tokens=48)
    tools = [agents.function_tool(get_weather)]
    return agents.Agent("Weather", model="base", tools=tools, model_settings=settings)


def check_loop(result):
    call, output, _ = result.new_items
    assert json.loads(call.raw_item.arguments) == {"city": "Oslo"}
    assert output.output == "It is snowing in Oslo."
    assert "snow" in result.final_output


def test_the_agents_sdk_answers_at_its_defaults(rig, run):
    result = run(agents.Runner.run(agents.Agent("Helper", model="base"), "Say hello."))
    assert result.final_output
    assert f"id={result.last_response_id}" in rig.server.log.read_text()


def test_the_agents_sdk_runs_a_tool_loop_whole_streamed_and_from_the_store(run):
    async def streamed():
        result = agents.Runner.run_streamed(weather_agent(), QUESTION)
        async for _ in result.stream_events():
            pass
        return result

    whole = run(agents.Runner.run(weather_agent(), QUESTION))
    stored = run(agents.Runner.run(weather_agent(), QUESTION, auto_previous_response_id=True))
    for result in whole, stored, run(streamed()):
        check_loop(result)
        assert result.final_output == whole.final_output
        assert result.context_wrapper.usage.total_tokens == whole.context_wrapper.usage.total_tokens


def test_the_agents_sdk_parses_an_output_type(run):
    settings = agents.ModelSettings(temperature=0)
    agent = agents.Agent("Reader", model="base", output_type=Place, model_settings=settings)
    assert run(agents.Runner.run(agent, QUESTION)).final_output == Place(city="Oslo")


def test_pydantic_ai_gets_text_and_a_typed_output(rig, run):
    async def streamed():
        async with agent.run_stream(QUESTION) as stream:
            return await stream.get_output()

    agent = pydantic_ai.Agent("openai:base", model_settings={"temperature": 0, "max_tokens": 40})
    whole = run(agent.run(QUESTION))
    assert whole.output == run(streamed()) != ""
    assert whole.response.provider_response_id.startswith("resp_")
    for kind in Place, pydantic_ai.NativeOutput(Place):
        typed = run(agent.run(QUESTION, output_type=kind))
        assert typed.output == Place(city="Oslo")
        assert run(agent.run("Thanks!", message_history=typed.all_messages())).output


def test_litellm_gets_one_answer_from_both_apis(rig):
    options = {"model": "openai/base", "api_base": f"{rig.server.url}/v1", "temperature": 0}
    messages = [{"role": "user", "content": QUESTION}]
    text = (
        litellm.completion(messages=messages, max_tokens=16, **options).choices[0].message.content
    )
    options |= {"input": QUESTION, "max_output_tokens": 16}  # LiteLLM sends no less.
    assert litellm.responses(**options).output_text == text != ""
    events = litellm.responses(stream=True, **options)
    assert "".join(each.delta for each in events if each.type.endswith("text.delta")) == text


def test_litellm_knows_a_prompt_that_is_too_long(rig):
    options = {"model": "openai/base", "api_base": f"{rig.server.url}/v1"}
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(messages=[{"role": "user", "content": "word " * 600}], **options)
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.responses(input="word " * 600, **options)


def test_a_stream_that_fails_says_so_and_stores_nothing(rig):
    body = {"input": "Hi", "stream": True, "ignore_eos": True}
    begun = rig.http.stream("POST", "/v1/responses", json=body)
    with rig.pulled("slow"), begun as stream, rig.pulled("die"):
        lines = [*stream.iter_lines()]
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    assert [each["sequence_number"] for each in events] == [*range(len(events))]
    failed, error = events[-2:]
    assert (failed["type"], error["type"]) == ("response.failed", "error")
    assert failed["response"]["error"]["message"] == error["message"] == error["error"]["message"]
    assert rig.http.get(f"/v1/responses/{failed['response']['id']}").status_code == 404
