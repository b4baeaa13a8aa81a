"""Finds a prompt's images, and refuses them where the model, options or adapters rule them out."""

from collections.abc import Mapping
from typing import Any

from multigraft.api.engine_config import EngineConfig
from multigraft.engine.images.prompt_images import ImageTools, PromptImages
from multigraft.engine.inputs import Chat, RawRequest
from multigraft.engine.shared_work import SharedWork
from multigraft.engine.tokenizer_pool import TokenizerPool
from multigraft.errors import InvalidRequestError
from multigraft.lora.blend import Blend, check_images
from multigraft.media.families import ImageTokens
from multigraft.media.processors import Processors
from multigraft.media.reader import ImageReader
from multigraft.model.model import Model
from multigraft.text.chat.image_parts import ImagePart, image_parts
from multigraft.text.tokenizer import Tokenizer
from multigraft.utils import checks
from multigraft.utils.deferred import Deferred

_DATA, _KWARGS = "multi_modal_data", "mm_processor_kwargs"


class ImageFinder:
    """Safe from any thread."""

    def __init__(
        self, config: EngineConfig, model: Model, tokenizers: TokenizerPool, max_rows: int
    ) -> None:
        """`max_rows` is the most tokens in a step."""
        self._config, self._model, self._tokenizers = config, model, tokenizers
        self._reader = ImageReader(config)
        self._processors = model.vision and Processors(model.vision, model.fetch, max_rows)

    def find(
        self, raw: RawRequest, blend: Blend, tokenizer: Tokenizer, shared: SharedWork
    ) -> Deferred[PromptImages | None]:
        """No image is read yet."""
        prompt, salt = raw.prompt, raw.tokenize.cache_salt
        if isinstance(prompt, Chat):
            parts, options = image_parts(prompt.messages), prompt.mm_processor_kwargs
        elif isinstance(prompt, Mapping):
            parts, options = _parts_of(prompt), prompt.get(_KWARGS)
            salt = own if isinstance(own := prompt.get("cache_salt"), str) and own else salt
        else:
            return None
        if not parts:
            self._check_unfilled(prompt, tokenizer)
            return None
        vision, processors, most = self._model.vision, self._processors, self._config.max_images
        if self._config.no_images or not vision or not processors:
            why = self._config.no_images or self._model.no_vision
            raise InvalidRequestError(
                f"{parts[0].field} is an image, and this model reads no images: {why}"
            )
        if len(parts) > most:
            raise InvalidRequestError(
                f"the prompt has {len(parts):,} images, and the limit is {most:,}; send fewer, or "
                "raise limit_mm_per_prompt (--limit-mm-per-prompt)"
            )
        check_images(blend)
        given = processors.checked(self._config.processor_options, "the engine's " + _KWARGS)
        given |= processors.checked(options)
        if not processors.is_loaded:
            yield from self._reader.run(processors.load)
        saved = {ref.source: ref.image_settings for ref, _ in blend if ref.image_settings}
        processor = processors.under(processors.of_adapters(saved), given)
        tools = ImageTools(self._reader, processor, tokenizer, self._tokenizers, shared)
        scope = raw.tenant.name, shared.digest(salt)
        names = self._names(tokenizer)
        return PromptImages(tools, parts, raw.pictures, names, vision.image_token, scope)

    def close(self) -> None:
        self._reader.close()

    def _names(self, tokenizer: Tokenizer) -> ImageTokens:
        assert self._model.vision and self._processors
        token, kind = self._model.vision.image_token, self._processors.kind
        if (image := tokenizer.token_name(token)) not in tokenizer.token_bytes.added:
            raise InvalidRequestError(
                f"the tokenizer has no special token for images, whose id is {token}; use the "
                "tokenizer that was saved with the model's processor"
            )
        around = (str(tokenizer.special_tokens.get(*each)) for each in (kind.opening, kind.closing))
        return ImageTokens(str(image), *around)

    def _check_unfilled(self, prompt: Chat | Mapping[str, Any], tokenizer: Tokenizer) -> None:
        """A prompt with an empty list of images must have no place for one."""
        if isinstance(prompt, Chat) or not self._processors:
            return
        if "image" in (prompt.get(_DATA) or ()):
            placeholder, _ = self._processors.kind.placeholder(self._names(tokenizer))
            text, tokens = prompt.get("prompt"), prompt.get("prompt_token_ids")
            token = tokenizer.backend.token_to_id(placeholder)
            if (isinstance(text, str) and placeholder in text) or (
                hasattr(tokens, "__contains__")
                and token in checks.items("prompt_token_ids", tokens)
            ):
                raise InvalidRequestError(
                    f"the prompt has the placeholder {placeholder}, and {_DATA} has no image"
                )


def _parts_of(prompt: Mapping[str, Any]) -> list[ImagePart]:
    """Images are known by their content, so `multi_modal_uuids` have no effect."""
    data = {} if prompt.get(_DATA) is None else prompt[_DATA]
    if not isinstance(data, Mapping):
        raise InvalidRequestError(
            f'{_DATA} is of type {type(data).__name__}; expected a dict such as {{"image": image}}'
        )
    for key, value in data.items():
        if key != "image" and value is not None and not (isinstance(value, list) and not value):
            raise checks.refuse(f"a key of {_DATA}", key, "image, the only kind supported")
    images, name = data.get("image"), f"{_DATA}['image']"
    if isinstance(images, Mapping):
        raise InvalidRequestError(
            f"{name} is a dict; expected images. Embeddings (image_embeds) are not supported"
        )
    if images is not None and not isinstance(images, list | tuple):
        if getattr(images, "ndim", 0) != 4:
            return [ImagePart(name, images)]
        images = [*images]
    uuids = prompt.get("multi_modal_uuids")
    if not images and isinstance(uuids, Mapping) and uuids.get("image"):
        raise InvalidRequestError(f"{name} is missing; multi_modal_uuids do not stand for images")
    return [ImagePart(f"{name}[{index}]", each) for index, each in enumerate(images or ())]
