"""Checks that a chat template writes each image once, and in order."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count

from multigraft.errors import InvalidRequestError
from multigraft.text.chat.image_parts import ImagePart
from multigraft.text.chat.inputs import ChatInputs, Render, new_nonce
from multigraft.text.chat.parts import IMAGE
from multigraft.text.chat.turn_markers import segments_of


def check_places(
    render: Render, inputs: ChatInputs, prompt: str, images: Sequence[ImagePart], placeholder: str
) -> None:
    if (found := sum(each.count(placeholder) for each in segments_of(prompt))) != len(images):
        raise _miscounted(render, inputs, images, placeholder, found)
    if len(images) > 1:  # Placeholders are all alike, so a numbered text shows each one's place.
        nonce = new_nonce()
        tagged = render(_changed(inputs, lambda number: f"{IMAGE}{nonce}{number:08}"))
        if (order := re.findall(nonce + r"(\d{8})", tagged)) != sorted(order):
            raise InvalidRequestError(
                "The chat template moves a message with an image past another, so the images "
                "would change places. Put them in the user's messages."
            )


def _miscounted(
    render: Render, inputs: ChatInputs, images: Sequence[ImagePart], placeholder: str, found: int
) -> InvalidRequestError:
    written = render(inputs).count(placeholder)

    def drops_one_up_to(last: int) -> bool:
        with suppress(InvalidRequestError):
            later = _changed(inputs, lambda number: "." if number <= last else IMAGE)
            return written - render(later).count(placeholder) <= last
        return False

    if (index := bisect_left(range(len(images)), True, key=drops_one_up_to)) < len(images):
        return InvalidRequestError(
            f"The chat template leaves out the image {images[index].field}, so the model would "
            "never see it. Move it to a user's message, or use another chat template."
        )
    return InvalidRequestError(
        f"The chat template writes {found} of the placeholder {placeholder} for "
        f"{len(images)} image(s). Use a chat template that writes one for each."
    )


def _changed(inputs: ChatInputs, change: Callable[[int], str]) -> ChatInputs:
    numbers = count()
    messages = [
        each | {"content": re.sub(IMAGE, lambda _: change(next(numbers)), each["content"])}
        if "content" in each
        else each
        for each in inputs.messages
    ]
    return inputs._replace(messages=messages)
