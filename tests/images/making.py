"""Tiny random models that read images, with their processors, pictures and adapters.

No weight has a value that would hide its being lost. transformers and PEFT are the oracle.
"""

import copy
import json
import re
import warnings
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np
import peft
import torch
import transformers
from PIL import Image, ImageDraw

from tests.model.settings import SETTINGS, TOKENS
from tests.model.small import module_of, save_tokenizer

FAMILIES = "smolvlm", "gemma3", "gemma4", "qwen3_5"
# Gemma 4 without clipping, standardizing and bidirectional attention is the second.
VARIANTS = "smolvlm2", "gemma4_plain", "qwen3_5_moe"
TOWER = r"model\.(vision_model|vision_tower|visual)\..*"
CONNECTOR = r"model\.(connector|multi_modal_projector|embed_vision|visual\.merger)\..*"
DECODER = r"model\.(text_model|language_model)\..*"


class Kind(NamedTuple):
    config: dict
    placeholder: str  # what its chat template writes for an image
    tokens: dict  # special ones by the tokenizer's attribute; the first stands for an embedding
    processor: str
    processor_options: dict
    image_processor: str
    image_options: dict
    other_tokens: tuple = ()


_FIRST = TOKENS["vocab_size"]  # the id of the first of a kind's tokens
_VOCABULARY = {"vocab_size": _FIRST + 48, "max_position_embeddings": 2048}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_SIZES = {"hidden_size": 32, "intermediate_size": 56, "patch_size": 4}
_LAYERS = _SIZES | {"num_hidden_layers": 2, "num_attention_heads": 4}
_SIGLIP = _LAYERS | {"layer_norm_eps": 0.05}
_SMOLVLM = Kind(
    {
        "model_type": "idefics3",
        "text_config": SETTINGS["llama3"]
        | _VOCABULARY
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},
        "vision_config": _SIGLIP | {"image_size": 24},
        "scale_factor": 2,
        "image_token_id": _FIRST,
    },
    "<image>",
    {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
        "end_of_utterance_token": "<end_of_utterance>",
    },
    "Idefics3Processor",
    {"image_seq_len": 9},
    "Idefics3ImageProcessor",
    _HALVES | {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}},
    tuple(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
)
_GEMMA3 = Kind(
    {
        "model_type": "gemma3",
        "text_config": SETTINGS["gemma3_multimodal"]["text_config"] | _VOCABULARY,
        "vision_config": _SIGLIP | {"image_size": 40, "vision_use_head": False},
        "mm_tokens_per_image": 25,  # more than the sliding window
        "image_token_index": _FIRST,
        "boi_token_index": _FIRST + 1,
        "eoi_token_index": _FIRST + 2,
    },
    "<start_of_image>",
    {
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    },
    "Gemma3Processor",
    {"image_seq_length": 25},
    "Gemma3ImageProcessor",
    _HALVES | {"size": {"height": 40, "width": 40}},
)
_GEMMA4_TEXT = (
    SETTINGS["gemma4_multimodal"]["text_config"]
    | _VOCABULARY
    | {"vocab_size_per_layer_input": _VOCABULARY["vocab_size"], "pad_token_id": 5}
)
_GEMMA4_TOWER = _LAYERS | {
    "num_key_value_heads": 2,
    "head_dim": 12,
    "rms_norm_eps": 0.05,
    "pooling_kernel_size": 2,
    "position_embedding_size": 160,
}
_GEMMA4 = Kind(
    {
        "model_type": "gemma4",
        "text_config": _GEMMA4_TEXT | {"use_bidirectional_attention": "vision"},
        "vision_config": _GEMMA4_TOWER | {"use_clipped_linears": True, "standardize": True},
        "image_token_id": _FIRST,
        "boi_token_id": _FIRST + 1,
        "eoi_token_id": _FIRST + 2,
        "audio_token_id": _FIRST + 3,
        "video_token_id": _FIRST + 4,
    },
    "<|image|>",
    {
        "image_token": "<|image|>",
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "audio_token": "<|audio|>",
        "video_token": "<|video|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
    },
    "Gemma4Processor",
    {"image_seq_length": 70},
    "Gemma4ImageProcessor",
    {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
)
_QWEN_ROPE = SETTINGS["qwen3_5"]["rope_parameters"] | {"mrope_section": [3, 2, 1]}
_QWEN_TEXT = _VOCABULARY | {"rope_parameters": _QWEN_ROPE}
_QWEN = Kind(
    {
        "model_type": "qwen3_5",
        "text_config": SETTINGS["qwen3_5"] | _QWEN_TEXT,
        "vision_config": _SIZES
        | {"depth": 2, "num_heads": 4, "out_hidden_size": 48, "num_position_embeddings": 25},
        "image_token_id": _FIRST,
        "video_token_id": _FIRST + 1,
        "vision_start_token_id": _FIRST + 2,
        "vision_end_token_id": _FIRST + 3,
    },
    "<|vision_start|><|image_pad|><|vision_end|>",
    {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_bos_token": "<|vision_start|>",
        "vision_eos_token": "<|vision_end|>",
    },
    "Qwen3VLProcessor",
    {},
    "Qwen2VLImageProcessor",
    _HALVES | {"patch_size": 4, "size": {"shortest_edge": 16**2, "longest_edge": 48**2}},
)


def _changed(kind, **config):
    return kind._replace(config=kind.config | config)


KINDS = {
    "smolvlm": _SMOLVLM,
    # As in the 2.2B, a crop's last pixels fill no patch.
    "smolvlm2": _changed(
        _SMOLVLM, model_type="smolvlm", scale_factor=3, vision_config=_SIGLIP | {"image_size": 26}
    )._replace(
        processor="SmolVLMProcessor",
        processor_options={"image_seq_len": 4},
        image_processor="SmolVLMImageProcessor",
        image_options=_HALVES
        | {"size": {"longest_edge": 52}, "max_image_size": {"longest_edge": 26}},
    ),
    "gemma3": _GEMMA3,
    "gemma4": _GEMMA4,
    "gemma4_plain": _changed(_GEMMA4, text_config=_GEMMA4_TEXT, vision_config=_GEMMA4_TOWER),
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _changed(
        _QWEN, model_type="qwen3_5_moe", text_config=SETTINGS["qwen3_5_moe"] | _QWEN_TEXT
    ),
}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def picture(seed=0, size=(56, 40)):
    """Coloured shapes on noise. `size` is the width and the height."""
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(0, 256, (size[1], size[0], 3), np.uint8))
    for _ in range(4):
        corners = np.sort(rng.integers(0, size, (2, 2)), axis=0).ravel().tolist()
        ImageDraw.Draw(image).ellipse(corners, fill=tuple(rng.integers(0, 256, 3).tolist()))
    return image


def prompt(family, num_images=1):
    """A prompt as vLLM takes it, with one placeholder for each image."""
    return "hello" + f" world{KINDS[family].placeholder}" * num_images + " what is that"


def random_module(family):
    """The same weights on every call."""
    module = module_of(copy.deepcopy(KINDS[family].config))
    generator = torch.Generator().manual_seed(1)
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if tensor.ndim > 3:  # a conv's kernel
            tensor.data *= (tensor.shape[-1] / tensor[0].numel()) ** 0.5
        elif name.endswith(("put_min", "put_max")):  # so that a tenth of the values are clipped
            bound = 1.2 + torch.rand((), generator=generator)
            tensor.data = bound if name.endswith("max") else -bound
        elif name.endswith(("std_bias", "std_scale")):
            noise = torch.randn(tensor.shape, generator=generator)
            tensor.data = noise if name.endswith("bias") else 0.2 + 0.05 * noise
    return module


def make_model(family, folder, **save_options):
    """Writes one of `KINDS` with its tokenizer and its processor's files, and returns `folder`."""
    kind = KINDS[family]
    random_module(family).save_pretrained(folder, **save_options)
    save_tokenizer(
        folder,
        [*kind.tokens.values(), *kind.other_tokens],
        chat_template=_TEMPLATE.replace("IMAGE", kind.placeholder),
        extra_special_tokens=kind.tokens,
        pad_token="<|endoftext|>",
    )
    named = {"processor_class": kind.processor}
    images = kind.image_options | named | {"image_processor_type": kind.image_processor}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    (folder / "processor_config.json").write_text(json.dumps(kind.processor_options | named))
    return folder


class ImageOracle:
    """transformers in float32 with its PIL processors. It takes a real model's folder too."""

    def __init__(self, folder):
        self.folder = folder

    @cached_property
    def module(self):
        loader = transformers.AutoModelForImageTextToText
        return loader.from_pretrained(self.folder, dtype=torch.float32).eval()

    @cached_property
    def processor(self):
        """It is put together without its parts for video and audio, which need torchvision."""
        images = json.loads((self.folder / "preprocessor_config.json").read_text())
        options = json.loads((self.folder / "processor_config.json").read_text())
        # SmolVLM's own class needs num2words, for videos, and writes an image as Idefics3's does.
        name = options.pop("processor_class").replace("SmolVLM", "Idefics3")

        class Processor(getattr(transformers, name)):
            def check_argument_for_proper_class(self, *_):
                pass

        image_class = getattr(transformers, images["image_processor_type"] + "Pil")
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)
        parts = dict.fromkeys(Processor.get_attributes()) | {
            "image_processor": image_class.from_pretrained(self.folder),
            "tokenizer": tokenizer,
        }
        path = self.folder / "chat_template.json"
        own = path.exists() and json.loads(path.read_text())["chat_template"]
        return Processor(**parts, **options, chat_template=own or tokenizer.chat_template)

    def inputs(self, text, images, **processor_options):
        """What the processor gives the model. `text` has a placeholder for each image."""
        batch = [list(images)] if images else None
        return self.processor(text=[text], images=batch, return_tensors="pt", **processor_options)

    def tokens(self, text, images, **processor_options):
        return self.inputs(text, images, **processor_options)["input_ids"][0].tolist()

    def logits(self, text, images, generated=(), adapter=None, **processor_options):
        """A row for each token of the prompt and of `generated`: the logits of the next one."""
        inputs = dict(self.inputs(text, images, **processor_options))
        more = torch.tensor([list(generated)], dtype=torch.long)
        ends = {"input_ids": more, "attention_mask": torch.ones_like(more)}
        ends |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), torch.zeros_like(more))
        inputs |= {key: torch.hstack([inputs[key], ends[key]]) for key in ends.keys() & inputs}
        with self.applying(adapter) as module, torch.no_grad():
            return module(**inputs).logits[0].double().numpy()

    def logprobs(self, output, text, images, adapter=None, **processor_options):
        """A row for each token of a `RequestOutput` but the first, for `oracle.largest_error`."""
        assert output.prompt_token_ids == self.tokens(text, images, **processor_options)
        generated = output.outputs[0].token_ids
        logits = self.logits(text, images, generated, adapter, **processor_options)[:-1]
        return torch.from_numpy(logits).log_softmax(-1).numpy()

    def save_random_adapter(
        self, folder, parts=(TOWER, CONNECTOR, DECODER), *, seed=0, std=0.1, **options
    ):
        """A LoRA on each linear layer in `parts`, unless `options` has `target_modules`.

        PEFT starts B at zero, so an ignored adapter would pass. Here it is random too.
        """
        targets = [
            name
            for name, layer in self.module.named_modules()
            if isinstance(layer, torch.nn.Linear) and any(re.fullmatch(p, name) for p in parts)
        ]
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": targets} | options)
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng():
            torch.manual_seed(seed)
            live = peft.get_peft_model(copy.deepcopy(self.module), config)
            for name, parameter in live.named_parameters():
                if re.search("lora_B|lora_embedding_A|lora_magnitude|modules_to_save", name):
                    parameter.data += std * torch.randn_like(parameter)
            live.save_pretrained(folder)
        return folder

    @contextmanager
    def applying(self, adapter):
        """The module under an adapter's folder, or None."""
        with warnings.catch_warnings(action="ignore"):
            if adapter is None:
                yield self.module
            else:
                yield peft.PeftModel.from_pretrained(copy.deepcopy(self.module), adapter)
