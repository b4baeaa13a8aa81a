"""Have a model call a function, and answer from the result. It needs `pip install openai`.

multigraft serve --chat-template examples/hermes.jinja
python examples/tool_calls.py [URL]
"""

import sys
from typing import Literal

import openai
from pydantic import BaseModel


class Weather(BaseModel):
    """Get the weather in a city."""

    city: Literal["Lima", "Oslo", "Tokyo"]

    def run(self) -> str:
        sky = {"Lima": "cloudy", "Oslo": "snowing", "Tokyo": "sunny"}[self.city]
        return f"It is {sky} in {self.city}."


def main(url: str = "http://127.0.0.1:8000") -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    request = {
        "model": client.models.list().data[0].id,
        "tools": [openai.pydantic_function_tool(Weather, name="get_weather")],
        "temperature": 0,
        "max_tokens": 48,
    }
    # A model that was trained to call tools can take "auto" both times.
    answer = client.chat.completions.parse(
        messages=messages, tool_choice="required", parallel_tool_calls=False, **request
    )
    messages.append(message := answer.choices[0].message)
    for call in message.tool_calls:
        result = call.function.parsed_arguments.run()
        print(f"{call.function.name}({call.function.arguments}) -> {result}")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    answer = client.chat.completions.create(messages=messages, tool_choice="none", **request)
    print(answer.choices[0].message.content)


if __name__ == "__main__":
    main(*sys.argv[1:])
