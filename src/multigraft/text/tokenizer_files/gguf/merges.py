"""The merges of a GGUF file's vocabulary: those that it lists, or those that its scores imply."""

import math

from multigraft.errors import ModelError
from multigraft.text.tokenizer_files.gguf.tokens import SPACE, Metadata, Tokens

# Cutting a piece at each place copies the square of its length.
_MAX_COPIED_CHARS = 2**27


def read_merges(metadata: Metadata, tokens: Tokens, model: str) -> list[tuple[str, str]]:
    if lines := metadata.items("ggml.merges", str):
        return _listed(lines, tokens)
    if model != "llama":
        raise ModelError("tokenizer.ggml.merges is missing or empty")
    ids = tokens.ids
    return [
        (left, right)
        for piece in _best_first(metadata, tokens)
        for cut in range(len(piece) - 1, 0, -1)
        if (left := piece[:cut]) in ids and (right := piece[cut:]) in ids
    ]


def _listed(lines: list[str], tokens: Tokens) -> list[tuple[str, str]]:
    merges, ids = [], tokens.ids
    for line in lines:
        left, _, right = line.partition(" ")
        if not (left in ids and right in ids and left + right in ids):
            raise ModelError(f"the merge {line!r:.40} is not of two tokens into a third")
        merges.append((left, right))
    return merges


def _best_first(metadata: Metadata, tokens: Tokens) -> list[str]:
    """The pieces that merging can make. Among equal scores, the longest come first."""
    count = len(metadata.get("ggml.tokens", list, []))
    scores = metadata.items("ggml.scores", float, int, count=count) or [0] * count
    if any(map(math.isnan, scores)):
        raise ModelError("tokenizer.ggml.scores has a value that is not a number")
    costs = {name: -scores[i] for name, i in tokens.ids.items() if name not in tokens.added}
    if len({*costs.values()}) <= 1:
        # A file made from a tokenizer.json has no true scores. Its ids are in their order, but
        # for runs of spaces, which Llama 2 and Mistral join last.
        costs = {name: tokens.ids[name] if name.strip(SPACE) else math.inf for name in costs}
    # Gemma adds runs of spaces as tokens, and so joins them first.
    costs |= {name: -math.inf for name in tokens.added if not name.strip(SPACE)}
    pieces = sorted(costs, key=len, reverse=True)
    if sum(len(piece) ** 2 for piece in pieces) > _MAX_COPIED_CHARS:
        raise ModelError(f"its tokens are too long, with up to {len(pieces[0]):,} characters")
    return sorted(pieces, key=costs.__getitem__)
