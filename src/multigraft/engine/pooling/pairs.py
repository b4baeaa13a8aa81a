"""A query and a document as one prompt: by a score template, or as the tokenizer pairs them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from multigraft.engine.inputs import Chat, Pair
from multigraft.engine.pooling.rules import PoolingRules
from multigraft.engine.pooling.texts import Texts
from multigraft.errors import InvalidRequestError
from multigraft.text.truncation import Frame
from multigraft.utils import checks
from multigraft.utils.deferred import Deferred

# The words that Qwen3-Reranker was trained on. Jinja would drop a line break at the very end.
_QWEN3_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
    'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ messages[0].content if messages[0].role == 'system' else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n{{ '' }}"
)
_QWEN3_ENDING = re.compile(r"<\|im_end\|>\n<\|im_start\|>assistant\s*(<think>\s*</think>\s*)?\Z")


class Pairs:
    def __init__(self, rules: PoolingRules, texts: Texts) -> None:
        self._rules, self._texts = rules, texts
        self._is_qwen3 = rules.pooler.pair_format == "qwen3"
        # One query often comes with many documents, so the work on the last one is kept.
        self._shortened: dict[tuple[str, int], str] = {}
        self._encoded: dict[str, list[int]] = {}

    def encode(self, pair: Pair) -> Deferred[Sequence[int]]:
        texts, key = self._texts, (pair.query, pair.max_tokens_per_query)
        if key not in self._shortened:
            self._shortened = {key: (yield from texts.shortened(*key))}
        document = yield from texts.shortened(pair.document, pair.max_tokens_per_doc)
        pair = replace(pair, query=self._shortened[key], document=document)
        if self._is_qwen3 and (ending := _written_ending(pair)):
            return (yield from self._written_out(pair, ending))
        template, is_given = self._template(pair)
        if template is not None:
            # vLLM adds special tokens to the text of a given template; sentence-transformers, which
            # reads the model's own, does not.
            chat = self._chat(pair, template, is_given)
            return (yield from texts.chat(chat, adds=is_given, keeps_opening=True))
        if pair.chat_template_kwargs:
            raise InvalidRequestError(
                "this reranker has no score template, so nothing would read instruction or "
                "chat_template_kwargs; give a chat_template with the roles query and document"
            )
        query = self._rules.prompt() + pair.query
        if texts.pooler.pair_format == "joined":
            return (yield from texts.plain(query + document))
        if query not in self._encoded:
            self._encoded = {query: (yield from texts.encode(query, False))}
        frame = texts.vocabulary.tokenizer.frames[1] if texts.adds_special_tokens(True) else Frame()
        second = yield from texts.encode(document, False)
        return texts.truncation.of_pair(self._encoded[query], second, frame)

    def _template(self, pair: Pair) -> tuple[str | None, bool]:
        """The score template, and whether the request or the server gave it."""
        vocabulary = self._texts.vocabulary
        if pair.chat_template is not None:
            return checks.text("chat_template", pair.chat_template), True
        own = vocabulary.tokenizer.template_source(None, None)
        # Most rerankers inherit a template for chats, which they were not trained with.
        has_own = bool(own) and (self._texts.is_templated or _names(own, "query", "document"))
        yields = has_own and vocabulary.has_own_template
        if _names(pair.base_template or "", "query", "document") and not yields:
            return pair.base_template, True
        if has_own:
            return own, False
        return _QWEN3_TEMPLATE if self._is_qwen3 else None, False

    def _chat(self, pair: Pair, template: str, is_given: bool) -> Chat:
        variables, prompt = pair.chat_template_kwargs, self._rules.prompt()
        has_system = _names(template, "system")
        if is_given and not has_system and self._rules.prompt_name is None:
            prompt = ""  # The default prompt was meant for the model's own template.
        if isinstance(variables, Mapping) and (has_system or "instruction" not in template):
            variables = dict(variables)  # As a message, it stays text and cannot be left out.
            prompt = variables.pop("instruction", None) or prompt
        messages = [
            {"role": "query", "content": pair.query},
            {"role": "document", "content": pair.document},
        ]
        chat = Chat(messages, {"chat_template": template, "chat_template_kwargs": variables})
        return self._texts.as_chat(chat, prompt, uses_files=not is_given)

    def _written_out(self, pair: Pair, ending: str) -> Deferred[Sequence[int]]:
        texts = self._texts
        tokens = yield from texts.encode(pair.query + pair.document, False)
        if not texts.truncation.cuts(len(tokens)):
            return tokens
        before = yield from texts.encode(pair.query, False)
        after = yield from texts.encode(ending, False)
        return texts.truncation.of_text(tokens, Frame(before, after))


def _names(template: str, *roles: str) -> bool:
    return all(re.search(rf"""['"]{role}['"]""", template) for role in roles)


def _written_ending(pair: Pair) -> str | None:
    """Programs for vLLM put Qwen's format into the two texts. A document alone cannot do so."""
    if pair.chat_template or pair.chat_template_kwargs or not pair.query.startswith("<|im_start|>"):
        return None
    found = _QWEN3_ENDING.search(pair.document[-100:])
    return found and found[0]
