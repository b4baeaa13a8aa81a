"""Agents send system messages after the first message, where many chat templates allow none."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from multigraft.engine.inputs import Chat
from multigraft.errors import InvalidRequestError
from multigraft.server.generation.image_parts import Content, content_of
from multigraft.server.openai.bodies import ChatBody
from multigraft.server.settings import ServerSettings
from multigraft.text.vocabulary import Vocabulary

_SYSTEM = ("system", "developer")


class AgentChatBody(ChatBody):
    """A chat translated from another protocol."""

    def chat(self, settings: ServerSettings) -> Chat:
        return _Chat(**vars(super().chat(settings)))


class _Chat(Chat):
    def render(self, vocabulary: Vocabulary) -> str:
        try:
            return super().render(vocabulary)
        except InvalidRequestError as error:
            if all(each["role"] not in _SYSTEM for each in self.messages[1:]):
                raise
            try:
                return Chat.render(replace(self, messages=self._folded()), vocabulary)
            except InvalidRequestError:
                raise error from None

    def _folded(self) -> list[Mapping[str, Any]]:
        """A later system message joins the turn before it, or after an answer starts the user's."""
        turns: list[tuple[Mapping[str, Any], list[Content]]] = []
        for each in self.messages:
            role = "user" if turns and each["role"] in _SYSTEM else each["role"]
            joins = (*_SYSTEM, "user", "tool") if each["role"] in _SYSTEM else ("user",)
            if role == "user" and turns and turns[-1][0]["role"] in joins:
                turns[-1][1].append(each["content"])
            else:
                turns.append(({**each, "role": role}, [each["content"]]))
        return [
            {**message, "content": _joined(contents)} if len(contents) > 1 else message
            for message, contents in turns
        ]


def _joined(contents: list[Content]) -> Content:
    lists = ([each] if isinstance(each, str) else each for each in contents)
    return content_of([part for parts in lists for part in parts], "\n\n")
