"""Finds stop strings in a text that arrives in pieces, at a cost that their number leaves alone."""

from array import array
from collections.abc import Mapping
from typing import NamedTuple

_ROOT, _NUM_CODES = 0, 0x110000
_BYTES_A_NODE = 160


class StopMatch(NamedTuple):
    rest: str  # the text from the start of the match to the end
    pattern: str
    stop: str


class StopAutomaton:
    """Aho and Corasick's automaton. A node stands for the start of a pattern."""

    def __init__(self, stops: Mapping[str, str]) -> None:
        """`stops` gives the stop string that each pattern stands for."""
        self.stops = stops
        self._children: dict[int, int] = {}  # by _NUM_CODES * node + character
        self._fallbacks = array("i", [_ROOT])  # the node of a node's longest ending
        self.matched = array("i", [0])  # the length of the longest pattern that ends at a node
        self.begun = array("i", [0])  # the length of a node's longest ending that can go on
        # Level by level, since a node is worked out from shallower ones.
        level, depth = [(pattern, _ROOT) for pattern in stops], 0
        while level:
            depth += 1
            level = [(each, self._child(node, ord(each[depth - 1]))) for each, node in level]
            for pattern, node in level:
                (self.matched if len(pattern) == depth else self.begun)[node] = depth
            level = [(pattern, node) for pattern, node in level if len(pattern) > depth]
        self.num_bytes = _BYTES_A_NODE * len(self._fallbacks)

    def step(self, node: int, code: int) -> int:
        while not (child := self._children.get(_NUM_CODES * node + code, _ROOT)) and node:
            node = self._fallbacks[node]
        return child

    def _child(self, node: int, code: int) -> int:
        if (key := _NUM_CODES * node + code) not in self._children:
            fallback = self.step(self._fallbacks[node], code) if node else _ROOT
            self._children[key] = len(self._fallbacks)
            self._fallbacks.append(fallback)
            self.matched.append(self.matched[fallback])
            self.begun.append(self.begun[fallback])
        return self._children[key]


class StopFinder:
    """One sample's place in the automaton."""

    def __init__(self, automaton: StopAutomaton) -> None:
        self.held = ""  # the longest ending of the text that may still become a match
        self._automaton, self._node = automaton, _ROOT

    def push(self, piece: str, check: bool) -> StopMatch | None:
        """The earliest match that ends in this piece; on a tie, the shortest."""
        automaton, node, text, matches = self._automaton, self._node, self.held + piece, []
        for end, character in enumerate(piece, len(self.held) + 1):
            node = automaton.step(node, ord(character))
            if check and (length := automaton.matched[node]):
                matches.append((end - length, end))
        if matches:
            start, end = min(matches)
            return StopMatch(text[start:], text[start:end], automaton.stops[text[start:end]])
        self._node, self.held = node, text[len(text) - automaton.begun[node] :]
        return None
