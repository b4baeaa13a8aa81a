"""A model's image processor, under the settings of an adapter, the engine and a request."""

import hashlib
import json
import logging
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from multigraft.core.images.spans import ImageRef
from multigraft.errors import AdapterError, InvalidRequestError, ModelError
from multigraft.media.families import FAMILIES, Family, ImageTokens, Layout
from multigraft.media.reader import ImageReader
from multigraft.model.files.choose import Fetch
from multigraft.model.files.json_file import read_json
from multigraft.model.vision.tower import Grid, Patches, Vision
from multigraft.utils import checks
from multigraft.utils.deferred import run

if TYPE_CHECKING:
    from multigraft.media.pictures import Picture, Size

logger = logging.getLogger("multigraft")

_MAX_PROCESSORS = _MAX_GRIDS = 64
_KWARGS = "mm_processor_kwargs"
_PROCESSOR, _IMAGE_PROCESSOR = "processor_config.json", "preprocessor_config.json"
# These change the patches too. An adapter's files may only repeat the model's values.
_FIXED = (
    *("do_resize", "do_rescale", "do_normalize", "resample", "rescale_factor", "image_mean"),
    *("image_std", "size", "max_image_size", "patch_size", "temporal_patch_size", "merge_size"),
    "pooling_kernel_size",
)


class Processor:
    def __init__(self, kind: type[Family], vision: Vision, max_rows: int, settings: str) -> None:
        self._max_crop_tokens = max_rows if vision.is_bidirectional else math.inf
        self.family, self._tower = kind(json.loads(settings), vision.tower), vision.tower
        self._check_grid = lru_cache(_MAX_GRIDS)(lambda grid: not vision.tower.table_rows(grid))
        self._key = hashlib.sha256(settings.encode()).digest()

    def layout(self, name: str, size: "Size", names: ImageTokens) -> Layout:
        try:
            layout, merge = self.family.layout(*size, names), self._tower.merge_size
            for grid in {*layout.grids}:
                self._check_grid(Grid(grid.height * merge, grid.width * merge))
        except (ValueError, ModelError) as error:
            raise InvalidRequestError(
                f"{name} is {size[0]:,} by {size[1]:,} pixels, which the model cannot take "
                f"({error}); crop or pad it"
            ) from None
        if (most := max(grid.size for grid in layout.grids)) > self._max_crop_tokens:
            raise InvalidRequestError(
                f"{name} has {most:,} tokens that must share a step, and a step holds "
                f"{self._max_crop_tokens:,}; raise max_num_batched_tokens, or ask for fewer in "
                f"{_KWARGS}"
            )
        return layout

    def ref(self, picture: "Picture", layout: Layout, reader: ImageReader) -> ImageRef:
        digest = hashlib.sha256(self._key + picture.digest).digest()
        read = partial(self._read, picture, layout.grids)
        return ImageRef(digest, lambda: run(reader.run(read, picture.size)), len(picture.data))

    def _read(self, picture: "Picture", grids: Sequence[Grid]) -> list[Patches]:
        crops, merge = self.family.crops(picture.values()), self._tower.merge_size
        found = [(crop.grid, crop.values.shape[1]) for crop in crops]
        width = self._tower.pixels.width
        if found != [(Grid(each.height * merge, each.width * merge), width) for each in grids]:
            raise ModelError(
                "the image processor's crops do not fit the prompt's layout and the vision tower; "
                "check the model's preprocessor_config.json against its config.json"
            )
        return crops


class Processors:
    """Safe from any thread."""

    def __init__(self, vision: Vision, fetch: Fetch | None, max_rows: int) -> None:
        self.kind, self._fetch = FAMILIES[vision.family], fetch
        self._made = lru_cache(_MAX_PROCESSORS)(partial(Processor, self.kind, vision, max_rows))
        self._saved: dict[str, Any] = {}
        self._base: Processor | None = None

    @property
    def is_loaded(self) -> bool:
        return self._base is not None

    def load(self) -> None:
        """Slow: it imports transformers' processors, and may download a file."""
        if self._base:
            return
        try:
            self._saved = self.kind.flattened(_present(self._read_settings()))
            base = self.under({}, {})
            base.family.layout(1, 1, ImageTokens("", "", ""))
        except Exception as error:  # transformers raises many types for odd settings.
            logger.warning("The image processor cannot be loaded: %s", error)
            raise InvalidRequestError(
                f"this model reads no images: its {_IMAGE_PROCESSOR} or {_PROCESSOR} is missing "
                "or unusable, as the log explains; save the processor with the model"
            ) from None
        self._base = base

    def under(self, adapters: Mapping[str, Any], options: Mapping[str, Any]) -> Processor:
        """The arguments are what `of_adapters` and `checked` gave."""
        settings = {**self._saved, **adapters, **self.kind.over_files, **options}
        return self._made(json.dumps(settings, sort_keys=True))

    def checked(self, given: object, name: str = _KWARGS) -> dict[str, Any]:
        if given is None:
            return {}
        if not isinstance(given, Mapping):
            raise checks.refuse(name, given, "a dict")
        options, flat = self.kind.options, _present(given)
        if isinstance(flat.get("images_kwargs"), Mapping):  # as transformers also takes them
            flat |= _present(flat.pop("images_kwargs"))
        for key in flat:
            if key not in options:
                raise checks.refuse(f"a key of {name}", key, f"one of {', '.join(options)}")
        return self.kind.flattened({k: options[k](f"{name}.{k}", v) for k, v in flat.items()})

    def of_adapters(self, saved: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """What the processors that adapters were saved with change, by each one's name."""
        changes = {name: own for name, each in saved.items() if (own := self._changes(name, each))}
        if any(each != next(iter(changes.values())) for each in changes.values()):
            raise AdapterError(
                f"{' and '.join(changes)} cannot be blended over an image: each brings other "
                "settings of the image processor; use them one at a time"
            )
        return next(iter(changes.values()), {})

    def _read_settings(self) -> Mapping[str, Any]:
        """transformers 5 saves the image processor within the processor's file, and prefers it."""
        assert self._fetch
        folder = self._fetch([_PROCESSOR, _IMAGE_PROCESSOR])
        whole = read_json(folder / _PROCESSOR, ModelError) if (folder / _PROCESSOR).exists() else {}
        return whole.get("image_processor") or read_json(folder / _IMAGE_PROCESSOR, ModelError)

    def _changes(self, adapter: str, saved: Mapping[str, Any]) -> dict[str, Any]:
        assert self._base
        options, usual = self.kind.options, _present(self._base.family.processor.to_dict())
        usual = json.loads(json.dumps(usual))
        own = {key: value for key, value in _present(saved).items() if value != usual.get(key)}
        try:
            for key in own.keys() & usual.keys() & {*_FIXED} - options.keys():
                raise checks.refuse(key, own[key], f"the model's {usual[key]}")
            settable = own.keys() & options.keys() - self.kind.over_files.keys()
            checked = self.checked({key: own[key] for key in settable}, "its processor's config")
        except InvalidRequestError as error:
            raise AdapterError(
                f"{adapter} has image settings that are not served: {error}"
            ) from None
        usual = self.kind.flattened(usual)
        return {key: value for key, value in checked.items() if value != usual.get(key)}


def _present(settings: Mapping[str, Any]) -> dict[str, Any]:
    """transformers reads null as the default, also within a size."""
    return {
        key: {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value
        for key, value in settings.items()
        if value is not None
    }
