"""How each family's processor cuts an image into crops, and writes it in a prompt."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from multigraft.model.library import import_transformers
from multigraft.model.vision.tower import Grid, Patches, Tower
from multigraft.utils import checks

_MAX_EDGE = 4096  # transformers' own bound for SmolVLM
_MAX_RESIZED_PIXELS = 1 << 24  # Qwen 3.5's default
_MAX_PAN_CROPS = 16


class ImageTokens(NamedTuple):
    """The tokens that make up an image in a prompt."""

    image: str
    opening: str
    closing: str


class Layout(NamedTuple):
    grids: tuple[Grid, ...]  # of each crop, in tokens
    text: str  # replaces the placeholder

    @property
    def num_tokens(self) -> int:
        return sum(grid.size for grid in self.grids)


class Family(ABC):
    """One of transformers' PIL image processors, under one set of settings."""

    module: ClassVar[str]
    class_name: ClassVar[str]
    # The tokenizer's keys for the tokens around an image, and their usual values.
    opening: ClassVar[tuple[str, str]]
    closing: ClassVar[tuple[str, str]]
    options: ClassVar[Mapping[str, Callable[[str, Any], object]]]  # that a request may set
    over_files: ClassVar[Mapping[str, object]] = {}  # what transformers' own processor passes

    def __init__(self, settings: dict[str, Any], tower: Tower) -> None:
        package = f"transformers.models.{self.module}"
        self.library = import_transformers(f"{package}.image_processing_pil_{self.module}")
        self.processor = getattr(self.library, self.class_name).from_dict(settings)
        self.patch_size, self.merge_size = tower.patch_size, tower.merge_size
        self.token_side = tower.patch_size * tower.merge_size  # in pixels

    @staticmethod
    def placeholder(names: ImageTokens) -> tuple[str, str]:
        """The token that an image's layout replaces, and what a chat template writes for one."""
        return names.image, names.image

    @staticmethod
    def flattened(settings: Mapping[str, Any]) -> dict[str, Any]:
        """The settings with one name for each, so that later ones can replace them."""
        return dict(settings)

    @abstractmethod
    def layout(self, width: int, height: int, names: ImageTokens) -> Layout:
        """Worked out from the size alone. A ValueError says why there is none."""

    @abstractmethod
    def crops(self, image: NDArray[np.uint8]) -> list[Patches]: ...

    def _process(self, image: object) -> Any:
        return self.processor([image], input_data_format="channels_last")

    def _convolved(self, crop: NDArray[Any]) -> Patches:
        """The patches that a convolution reads from (channels, height, width)."""
        size, merge = self.patch_size, self.merge_size
        rows, columns = (side // self.token_side for side in crop.shape[1:])
        blocks = crop[:, : rows * self.token_side, : columns * self.token_side]
        blocks = blocks.reshape(-1, rows, merge, size, columns, merge, size)
        values = np.ascontiguousarray(blocks.transpose(1, 4, 2, 5, 0, 3, 6), np.float32)
        grid = Grid(rows * merge, columns * merge)
        return Patches(values.reshape(grid.size, -1), grid)


def _edges(keys: tuple[str, ...], most: int, name: str, value: object) -> dict[str, int]:
    if not isinstance(value, Mapping) or not value or not value.keys() <= {*keys}:
        raise checks.refuse(name, value, f"a dict with {' or '.join(keys)}")
    return {key: checks.integer(f"{name}.{key}", each, 1, most) for key, each in value.items()}


def _blank(width: int, height: int) -> NDArray[np.uint8]:
    """An image that takes no memory, for the functions that read only a shape."""
    return np.broadcast_to(np.uint8(0), (3, height, width))


class Idefics3(Family):
    """SmolVLM's too, whose processor is a copy of this one."""

    module, class_name = "idefics3", "Idefics3ImageProcessorPil"
    opening = closing = "fake_image_token", "<fake_token_around_image>"
    options: ClassVar = {
        "do_image_splitting": checks.flag,
        "size": partial(_edges, ("longest_edge",), _MAX_EDGE),
    }
    over_files: ClassVar = {"do_pad": False}  # All crops have one size, so the mask says nothing.

    def layout(self, width: int, height: int, names: ImageTokens) -> Layout:
        side = self.processor.max_image_size["longest_edge"]
        grid = Grid(side // self.token_side, side // self.token_side)
        rows, columns = self._split(width, height, side)
        crop = names.image * grid.size
        text = "".join(
            "".join(f"{names.opening}<row_{row}_col_{c}>{crop}" for c in range(1, columns + 1))
            + ("\n\n" if row == rows else "\n")
            for row in range(1, rows + 1)
        )
        whole = f"{names.opening}<global-img>{crop}{names.closing}"
        return Layout((grid,) * (rows * columns + 1), text + whole)

    def crops(self, image: NDArray[np.uint8]) -> list[Patches]:
        return [*map(self._convolved, self._process([image])["pixel_values"][0])]

    def _split(self, width: int, height: int, side: int) -> tuple[int, int]:
        """`get_number_of_image_patches` rounds otherwise than the processor itself does."""
        processor, size = self.processor, self.processor.size
        if not processor.do_image_splitting:
            return 0, 0
        if processor.do_resize and size.longest_edge:
            resized = self.library.get_resize_output_image_size
            height, width = resized(_blank(width, height), size.longest_edge)
        elif processor.do_resize:
            height, width = size.height, size.width
        most, ratio = math.ceil(max(width, height) / side), width / height
        if width >= height:
            counts = math.ceil(int(most * side / ratio) / side), most
        else:
            counts = most, math.ceil(int(most * side * ratio) / side)
        if not all(counts):
            raise ValueError("a side would be left with no pixels")
        return counts if most > 1 else (0, 0)


class Gemma3(Family):
    module, class_name = "gemma3", "Gemma3ImageProcessorPil"
    opening, closing = ("boi_token", "<start_of_image>"), ("eoi_token", "<end_of_image>")
    options: ClassVar = {
        "do_pan_and_scan": checks.flag,
        "pan_and_scan_min_crop_size": partial(checks.integer, low=1, high=1 << 16),
        "pan_and_scan_max_num_crops": partial(checks.integer, low=1, high=_MAX_PAN_CROPS),
        "pan_and_scan_min_ratio_to_activate": partial(checks.number, low=0),
    }
    over_files: ClassVar = {
        "do_pan_and_scan": False,
        "pan_and_scan_min_crop_size": 256,
        "pan_and_scan_max_num_crops": 4,
        "pan_and_scan_min_ratio_to_activate": 1.2,
    }

    @staticmethod
    def placeholder(names: ImageTokens) -> tuple[str, str]:
        return names.opening, names.opening

    def layout(self, width: int, height: int, names: ImageTokens) -> Layout:
        processor, count = self.processor, 0
        if processor.do_pan_and_scan:
            given = {key: getattr(processor, key) for key in self.options if key.startswith("pan")}
            count = len(processor.pan_and_scan(_blank(width, height), **given))
        size = processor.size
        grid = Grid(size.height // self.token_side, size.width // self.token_side)
        text = crop = f"\n\n{names.opening}{names.image * grid.size}{names.closing}\n\n"
        if count:  # The model was trained on these words.
            text = f"Here is the original image {crop} and here are some crops to help you see "
            text += "better " + " ".join([crop] * count)
        return Layout((grid,) * (count + 1), text)

    def crops(self, image: NDArray[np.uint8]) -> list[Patches]:
        return [*map(self._convolved, self._process(image)["pixel_values"])]


def _soft_tokens(name: str, value: object) -> int:
    if (count := checks.integer(name, value, 1)) not in (70, 140, 280, 560, 1120):
        raise checks.refuse(name, value, "70, 140, 280, 560 or 1120")
    return count


class Gemma4(Family):
    module, class_name = "gemma4", "Gemma4ImageProcessorPil"
    opening, closing = ("boi_token", "<|image>"), ("eoi_token", "<image|>")
    options: ClassVar = {"max_soft_tokens": _soft_tokens}

    def layout(self, width: int, height: int, names: ImageTokens) -> Layout:
        most = self.processor.max_soft_tokens * self.merge_size**2
        sides = self.library.get_aspect_ratio_preserving_size(
            height, width, self.patch_size, most, self.merge_size
        )
        grid = Grid(*(side // self.token_side for side in sides))
        return Layout((grid,), names.opening + names.image * grid.size + names.closing)

    def crops(self, image: NDArray[np.uint8]) -> list[Patches]:
        output, merge = self._process(image), self.merge_size
        width, height = map(int, output["image_position_ids"][0].max(0) + 1)
        values = output["pixel_values"][0][: height * width]  # The rest is padding.
        blocks = values.reshape(height // merge, merge, width // merge, merge, -1).swapaxes(1, 2)
        values = np.ascontiguousarray(blocks, np.float32).reshape(height * width, -1)
        return [Patches(values, Grid(height, width))]


class Qwen(Family):
    module, class_name = "qwen2_vl", "Qwen2VLImageProcessorPil"
    opening = "vision_start_token", "<|vision_start|>"
    closing = "vision_end_token", "<|vision_end|>"
    options: ClassVar = {
        "min_pixels": partial(checks.integer, low=1, high=_MAX_RESIZED_PIXELS),
        "max_pixels": partial(checks.integer, low=1, high=_MAX_RESIZED_PIXELS),
        "size": partial(_edges, ("shortest_edge", "longest_edge"), _MAX_RESIZED_PIXELS),
    }

    @staticmethod
    def placeholder(names: ImageTokens) -> tuple[str, str]:
        return names.image, names.opening + names.image + names.closing

    @staticmethod
    def flattened(settings: Mapping[str, Any]) -> dict[str, Any]:
        rest, keys = dict(settings), {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
        return {keys.get(key, key): value for key, value in rest.pop("size", {}).items()} | rest

    def layout(self, width: int, height: int, names: ImageTokens) -> Layout:
        size = self.processor.size
        sides = self.library.smart_resize(
            height, width, self.token_side, size.shortest_edge, size.longest_edge
        )
        grid = Grid(*(side // self.token_side for side in sides))
        return Layout((grid,), names.image * grid.size)

    def crops(self, image: NDArray[np.uint8]) -> list[Patches]:
        output = self._process(image)
        grid = Grid(*map(int, output["image_grid_thw"][0][1:]))
        return [Patches(np.ascontiguousarray(output["pixel_values"], np.float32), grid)]


FAMILIES: Mapping[str, type[Family]] = {
    "idefics3": Idefics3,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "qwen3_5": Qwen,
}
