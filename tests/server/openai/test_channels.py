"""A model that reasons in channels, as gpt-oss does, on a server with no parser flag."""

import shutil

import pytest

from tests.server.openai.test_tools import ask, script, summary
from tests.server.rig import rigged
from tests.text.chat.test_channels import CHANNELS, NEXT

START, END, CHANNEL, MESSAGE = 3, 4, 5, 6
RENAMED = {
    "<repo_name>": "<|start|>",
    "<reponame>": "<|end|>",
    "<file_sep>": "<|channel|>",
    "<filename>": "<|message|>",
}


@pytest.fixture(scope="module")
def client(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("channels") / "model")
    for path in folder.glob("tokenizer*.json"):
        text = path.read_text()
        for old, new in RENAMED.items():
            text = text.replace(old, new)
        path.write_text(text)
    (folder / "chat_template.jinja").write_text(CHANNELS + NEXT)
    with rigged(folder) as rig, rig.server.client() as client:
        yield client


@pytest.mark.parametrize("is_shown", [True, False])
def test_the_content_is_the_final_channel(client, is_shown):
    thought, final = (CHANNEL, "analysis", MESSAGE, "Hm."), (CHANNEL, "final", MESSAGE, "Yes.")
    output = script(*thought, END, START, "assistant", *final)
    [choice] = ask(
        client, tools=None, structured_outputs=output, include_reasoning=is_shown
    ).choices
    assert summary(choice) == ("Hm." if is_shown else "", "Yes.", [], "stop")


def test_a_constraint_starts_in_the_final_channel(client):
    """A penalty ends the reasoning: the favoured word loses to the marker once it is used."""
    fields = {"logit_bias": {1000: 60, END: 40, CHANNEL: 20}, "frequency_penalty": 2}
    [choice] = ask(client, tools=None, temperature=0, guided_choice=["yes"], **fields).choices
    reasoning, content, _, reason = summary(choice)
    assert (bool(reasoning), content, reason) == (True, "yes", "stop")
