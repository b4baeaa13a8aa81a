"""Replace each image's placeholder by its layout, and find the crops among the tokens."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from multigraft.media.families import Layout

Encode = Callable[[str], list[int]]


def expanded_text(
    segments: Sequence[str], placeholder: str, layouts: Sequence[Layout]
) -> list[str]:
    """The segments of a prompt that has one placeholder for each layout."""
    texts, result = (layout.text for layout in layouts), []
    for segment in segments:
        first, *rest = segment.split(placeholder)
        result.append(first + "".join(next(texts) + each for each in rest))
    return result


def expanded_tokens(
    tokens: Sequence[int],
    placeholder: int,
    layouts: Sequence[Layout],
    encode: Encode,
    text_of: Callable[[int], str],
) -> list[int]:
    """Gemma 3's layouts begin and end with line breaks, which join those beside them."""
    joins_breaks = any(layout.text.endswith("\n") for layout in layouts)
    texts = (layout.text for layout in layouts)
    result: list[int] = []
    pending = ""

    def is_break(token: int) -> bool:
        return joins_breaks and set(text_of(token)) == {"\n"}

    for token in tokens:
        if token == placeholder:
            if not pending and result and is_break(result[-1]):
                pending = text_of(result.pop())
            pending += next(texts)
        elif pending and is_break(token):
            pending += text_of(token)
        else:
            result += [*encode(pending), token] if pending else [token]
            pending = ""
    return result + encode(pending)


def crop_starts(
    tokens: Sequence[int], image_token: int, layouts: Sequence[Layout], encode: Encode
) -> list[list[int]] | None:
    """Where each image's crops begin, unless the tokens lack or add any of a layout's."""
    ids = np.asarray(tokens)
    places = np.flatnonzero(ids == image_token)
    if len(places) != sum(layout.num_tokens for layout in layouts):
        return None
    starts = []
    for layout in layouts:
        # What lies outside its first and last tags may join the text around it.
        own = np.array(encode(layout.text[layout.text.find("<") : layout.text.rfind(">") + 1]))
        within = np.flatnonzero(own == image_token)
        if len(within) != layout.num_tokens:
            return None
        first = places[0] - within[0]
        if first < 0 or not np.array_equal(ids[first : first + len(own)], own):
            return None
        offsets = accumulate((grid.size for grid in layout.grids[:-1]), initial=0)
        starts.append([int(places[offset]) for offset in offsets])
        places = places[layout.num_tokens :]
    return starts
