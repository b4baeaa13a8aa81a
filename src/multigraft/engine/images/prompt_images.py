"""One prompt's images, from their placeholders to their spans."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from multigraft.core.images.spans import ImageSpan
from multigraft.engine.context import Context
from multigraft.engine.inputs import Chat
from multigraft.engine.shared_work import SharedWork
from multigraft.engine.tokenizer_pool import TokenizerPool
from multigraft.errors import InvalidRequestError
from multigraft.media.families import ImageTokens, Layout
from multigraft.media.placeholders import crop_starts, expanded_text, expanded_tokens
from multigraft.media.processors import Processor
from multigraft.media.reader import ImageReader, check_totals
from multigraft.text.chat.image_parts import ImageMarkup, ImagePart
from multigraft.text.chat.turn_markers import QuotingPrompt, segments_of
from multigraft.text.tokenizer import Tokenizer
from multigraft.utils import checks
from multigraft.utils.deferred import Deferred

if TYPE_CHECKING:
    from multigraft.media.pictures import Opened, Picture, Size


class ImageTools(NamedTuple):
    reader: ImageReader
    processor: Processor
    tokenizer: Tokenizer
    tokenizers: TokenizerPool
    shared: SharedWork


class PromptImages:
    """Expand the prompt's text or tokens, which reads the images, and then ask for `spans`."""

    def __init__(
        self,
        tools: ImageTools,
        parts: Sequence[ImagePart],
        pictures: Sequence["Picture"],
        names: ImageTokens,
        image_token: int,
        scope: Hashable,
    ) -> None:
        """`pictures` are those of an earlier reading of the same parts, if there was one."""
        self.pictures, self._tools, self._parts = tuple(pictures), tools, parts
        self._names, self._image_token, self._scope = names, image_token, scope
        self._markup = ImageMarkup(*tools.processor.family.placeholder(names), frozenset(names))
        self._encode = partial(tools.tokenizer.encode, add_special_tokens=False)
        self._layouts: list[Layout] = []

    def in_chat(self, chat: Chat) -> Chat:
        return replace(chat, image_markup=self._markup)

    def as_content(self, text: str) -> list[object]:
        """A text with placeholders as the parts of a message."""
        first, *rest = text.split(self._markup.text)
        self._check_count(len(rest))
        content: list[object] = [first]
        for part, after in zip(self._parts, rest, strict=True):
            content += [{"type": "image", "image": part.source}, after]
        return content

    def expand_text(self, text: str, context: Context | None, may_cut: bool) -> Deferred[str]:
        segments, placeholder = segments_of(text), self._markup.placeholder
        self._check_count(sum(each.count(placeholder) for each in segments))
        num_others = 0
        if context and not may_cut:
            context.check_text(text, self._tools.tokenizer)
            tokens = yield from self._tools.tokenizers.run(text, lambda: self._encode(text))
            num_others = len(tokens) - len(self._parts)
        yield from self._read(context, num_others)
        expanded = expanded_text(segments, placeholder, self._layouts)
        return (
            QuotingPrompt(expanded, text.markers)
            if isinstance(text, QuotingPrompt)
            else expanded[0]
        )

    def expand_tokens(
        self, given: Sequence[int], context: Context, may_cut: bool
    ) -> Deferred[Sequence[int]]:
        """The tokens have one placeholder for each image, or are expanded already."""
        tokens, tokenizer = checks.token_ids("prompt_token_ids", given), self._tools.tokenizer
        placeholder = self._encode(self._markup.placeholder)[-1]
        num_placeholders, num_filled = tokens.count(placeholder), tokens.count(self._image_token)
        is_expanded = num_filled > (len(self._parts) if placeholder == self._image_token else 0)
        if not is_expanded:
            self._check_count(num_placeholders)
        num_others = len(tokens) - (num_filled if is_expanded else num_placeholders)
        yield from self._read(context, 0 if may_cut else num_others)
        num_kept = sum(layout.text.count(self._markup.placeholder) for layout in self._layouts)
        starts = crop_starts(tokens, self._image_token, self._layouts, self._encode)
        if starts and num_placeholders == num_kept:
            return tokens
        if is_expanded:
            counts = ", ".join(str(layout.num_tokens) for layout in self._layouts)
            raise InvalidRequestError(
                f"prompt_token_ids have {num_filled:,} of the token {self._names.image}, which do "
                f"not match the layout of the images ({counts} tokens); send one "
                f"{self._markup.placeholder} for each image, or the mm_processor_kwargs with "
                "which the ids were expanded"
            )
        return expanded_tokens(
            tokens, placeholder, self._layouts, self._encode, tokenizer.token_text
        )

    def spans(self, tokens: Sequence[int]) -> tuple[ImageSpan, ...]:
        """`tokens` are the prompt's final ones, after any truncation."""
        if not (starts := crop_starts(tokens, self._image_token, self._layouts, self._encode)):
            if [*tokens].count(self._image_token) > sum(each.num_tokens for each in self._layouts):
                raise InvalidRequestError(
                    f"the prompt has the token {self._names.image} outside its images; remove it"
                )
            raise InvalidRequestError(
                f"cutting the prompt to {len(tokens):,} tokens would cut an image; raise "
                "truncate_prompt_tokens, shorten the text, or send fewer or smaller images"
            )
        spans, (reader, processor, _, _, shared) = [], self._tools
        for picture, layout, own in zip(self.pictures, self._layouts, starts, strict=True):
            key = picture.digest, processor
            ref = shared.cached(key, partial(processor.ref, picture, layout, reader))
            crops = enumerate(zip(own, layout.grids, strict=True))
            spans += [ImageSpan(start, grid, ref, index) for index, (start, grid) in crops]
        return tuple(spans)

    def _check_count(self, found: int) -> None:
        if found != len(self._parts):
            raise InvalidRequestError(
                f"the prompt has {found:,} of the placeholder {self._markup.text} and "
                f"{len(self._parts):,} image(s); it needs one for each image"
            )

    def _read(self, context: Context | None, num_others: int) -> Deferred[None]:
        """Headers give the number of tokens, which no rotation changes, before any decoding."""
        if not self.pictures:
            reader, shared = self._tools.reader, self._tools.shared
            opened: list[Opened] = []
            for part in self._parts:
                # The entry holds the source, so that no other object takes its id.
                source = part.source
                key = "source", source if isinstance(source, str | bytes) else id(source)
                shared.cached(("held", key), partial(list, [source]))
                opened.append((yield from shared.once(key, reader.open(*part))))
                check_totals(part.field, {id(each): each for each in opened}.values())
                num_others += self._layout(part, opened[-1].size).num_tokens
                if context:
                    context.check_least(num_others)
            pictures = []
            for each in opened:
                decoding = reader.decode(each, self._scope)
                pictures.append((yield from shared.once(each.digest or id(each), decoding)))
            self.pictures = tuple(pictures)
        sizes = (picture.size for picture in self.pictures)
        self._layouts = [*map(self._layout, self._parts, sizes)]

    def _layout(self, part: ImagePart, size: "Size") -> Layout:
        return self._tools.processor.layout(part.field, size, self._names)
