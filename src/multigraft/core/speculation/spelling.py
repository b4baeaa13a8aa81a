"""Sources of drafts that are text, and so need the request's tokenizer."""

import re
from itertools import pairwise
from typing import Protocol
from weakref import WeakKeyDictionary

from multigraft.core.speculation.tokens import END, as_text

_MAX_PROMPT_CHARS, _MAX_WORD_TOKENS, _DRAFT_CHARS = 2**15, 4, 40
_LAST_WORD = re.compile(r"(\W?)(\w+)\Z")
# JSON as models lay it out, with an x for each key and value. Of equal matches, the last counts.
_JSON = """{"x": "x", "x": ["x", "x"]}
{
  "x": {
    "x": "x"
  },
  "x": [
    "x",
    "x"
  ],
  "x": "x"
}
```json
{
  "x": [
    {
      "x": "x",
      "x": "x"
    }
  ]
}
```x[
    {
      "x": "x"
    },
    {
      "x": "x",
  "x": "x"""


class Tokenizer(Protocol):
    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]: ...

    def token_text(self, token_id: int) -> str: ...


_punctuation: WeakKeyDictionary[Tokenizer, str] = WeakKeyDictionary()


class Speller:
    """A word has other tokens after a quote than after a space, and others again with a capital."""

    def __init__(self, tokenizer: Tokenizer, prompt: str) -> None:
        self._tokenizer, self._prompt = tokenizer, prompt
        self._start = self._position = max(len(prompt) - _MAX_PROMPT_CHARS, 0)
        self._line_break = tokenizer.encode("\n", False)
        if (punctuation := _punctuation.get(tokenizer)) is None:
            tokens = tokenizer.encode(_JSON, False)
            punctuation = _punctuation[tokenizer] = "".join(
                END if "x" in tokenizer.token_text(token) else chr(token) for token in tokens
            )
        self.punctuation = punctuation  # the tokens of JSON, with END for each key and value

    def continuation(self, answer: str) -> tuple[str, int]:
        """The tokens that follow the answer's last word in the prompt, and that word's length."""
        texts = map(self._tokenizer.token_text, map(ord, answer[-_MAX_WORD_TOKENS:]))
        if not (found := _LAST_WORD.search("".join(texts))):
            return "", 0
        before, word = found.groups()
        spellings = [] if before == " " else [word]  # After a space, the tokens would have matched.
        if word[0].isupper():
            spellings.append(word.lower())
        for spelling in spellings:
            if end := self._find(spelling):
                self._position = end
                return self._encode(self._prompt[end : end + _DRAFT_CHARS]), len(word)
        return "", 0

    def word_end(self, source: str, start: int) -> int:
        """Where the word ends that has the token at `start`."""
        tokens = source[start : start + _MAX_WORD_TOKENS]
        for before, text in pairwise(map(self._tokenizer.token_text, map(ord, tokens))):
            if not (before[-1:].isalpha() and text[:1].islower()):
                break
            start += 1
        return start + 1

    def _find(self, word: str) -> int:
        """Where the word ends. An answer tends to take words in the prompt's order."""
        for start in self._position, self._start:
            for space in " \n":
                if (index := self._prompt.find(space + word, start)) >= 0:
                    return index + 1 + len(word)
        return 0

    def _encode(self, text: str) -> str:
        text = text.encode(errors="ignore").decode()  # A text that came with its ids is unchecked.
        # Some tokenizers put a space before a text. The last token may be a part of a word.
        tokens = self._tokenizer.encode("\n" + text, False)
        return as_text(tokens[len(self._line_break) : -1])
