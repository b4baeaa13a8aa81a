"""Copy an adapter out of a live PeftModel or a state dict, without importing torch."""

import io
import json
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multigraft.errors import AdapterError, InvalidRequestError
from multigraft.lora.peft.config import parse_peft_config
from multigraft.lora.peft.plan import AdapterReader, errors_about
from multigraft.lora.peft.quantized_copies import quantized_copies
from multigraft.lora.peft.tensor_info import tensor_info
from multigraft.lora.source.folder import CheckedAdapter, planned_ref
from multigraft.lora.source.image_settings import processor_files, with_image_settings
from multigraft.lora.source.pooling import pooling_of
from multigraft.lora.source.text_files import text_of, with_text
from multigraft.model.files.choose import CONFIG
from multigraft.model.files.stored import DTYPES


def copy_adapter(
    reader: AdapterReader, name: str, source: Any, tokenizer: object
) -> CheckedAdapter:
    """A ref that holds the weights. Its digest is that of the folder that PEFT would save."""
    with errors_about(f"adapter {name!r}"):
        config, arrays, ends = saved_state(source, reader.model.spec.vocab_size)
        peft_config = parse_peft_config(config)
        infos = [
            tensor_info(key, dtype_name, array.shape)
            for dtype_name, dtype in DTYPES.items()
            for key, array in sorted(arrays.items())
            if array.dtype == dtype
        ]
        plan = reader.plan(peft_config, infos)
        values = b"".join(arrays[info.name].tobytes() for info in infos)
        text = None if tokenizer is None else text_of(tokenizer)
        files = {**(text.read() if text else {}), **classifier_files(source)}
        pooling = pooling_of(reader.model, plan, files.get, text)
        adapter = pooling.adapter(reader.read(plan, io.BytesIO(values)))
    ref = pooling.ref(planned_ref(name, adapter.digest, plan, lambda: adapter))
    ref = with_image_settings(ref, (processor := processor_files(tokenizer)).get)
    if plan.tower_structure or processor:
        ref = replace(ref, version=(ref.version, plan.tower_structure, *processor.values()))
    if ends := ends - reader.model.eos_token_ids:
        ref = replace(ref, version=(ref.version, ends), end_tokens=ends)
    if text:
        ref = replace(with_text(ref, text), version=(ref.version, text.digest))
    return CheckedAdapter(ref, peft_config.base_model_name_or_path, peft_config.revision)


def saved_state(
    source: Any, vocab_size: int
) -> tuple[dict[str, Any], dict[str, NDArray[Any]], frozenset[int]]:
    """The config and the tensors that PEFT would save, and a live model's end tokens."""
    is_pair = isinstance(source, tuple | list) and len(source) == 2
    if not (isinstance(source[1], Mapping) if is_pair else hasattr(source, "peft_config")):
        raise InvalidRequestError(
            f"source is of type {type(source).__name__}; expected a path, a LoRARequest, "
            "a PeftModel or (config, state_dict)"
        )
    config, state = source if is_pair else _active_adapter(source, vocab_size)
    parse_peft_config(settings := _plain_config(config))
    copies = quantized_copies({str(key): _is_float(tensor) for key, tensor in state.items()})
    arrays = {str(key): _array(key, x) for key, x in state.items() if key not in copies}
    return settings, arrays, frozenset() if is_pair else _end_tokens(source)


def classifier_files(source: Any) -> dict[str, bytes]:
    """What a live classifier's config says of its head, which PEFT does not save."""
    bare = source.get_base_model() if hasattr(source, "get_base_model") else source
    if not (name := type(bare).__name__).endswith("Classification"):
        return {}
    settings = {key: getattr(bare.config, key, None) for key in ("id2label", "problem_type")}
    settings["pad_token_id"] = getattr(bare.config.get_text_config(), "pad_token_id", None)
    return {CONFIG: json.dumps(settings | {"architectures": [name]}).encode()}


def _active_adapter(model: Any, vocab_size: int) -> tuple[Any, dict[str, Any]]:
    """The active adapter's config, and the tensors that PEFT would save."""
    # `active_adapters` is a property of a PeftModel, and a method of a transformers model.
    is_bare = callable(model.active_adapters)
    active = model.active_adapters() if is_bare else model.active_adapters
    if len(active) != 1:
        raise AdapterError(f"the model's active adapters are {active}; pick one with set_adapter")
    config = model.peft_config[active[0]]
    parse_peft_config(_plain_config(config))  # before PEFT is asked for a kind that is not served
    # With save_embedding_layers="auto", PEFT would ask the hub for the vocabulary at each swap.
    bare = model if is_bare else model.get_base_model()
    is_tuned = not getattr(config, "trainable_token_indices", None) and any(
        name in (config.target_modules or ()) for name in ("embed_tokens", "lm_head")
    )
    with_tables = is_tuned or bare.config.get_text_config().vocab_size != vocab_size
    state = import_module("peft").get_peft_model_state_dict(
        model, adapter_name=active[0], unwrap_compiled=True, save_embedding_layers=with_tables
    )
    return config, state


def _end_tokens(model: Any) -> frozenset[int]:
    """The token ids on which the model's own `generate` stops."""
    ids = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    listed = np.ravel([] if ids is None else ids.tolist() if hasattr(ids, "tolist") else ids)
    if listed.size and listed.dtype.kind not in "iu":
        raise AdapterError(f"generation_config.eos_token_id is {ids!r}; expected integers")
    return frozenset(listed.tolist())


def _plain_config(config: Any) -> dict[str, Any]:
    """The config as it would read from a file."""
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(settings, Mapping):
        raise AdapterError(f"config is of type {type(config).__name__}; pass a LoraConfig or dict")

    def plain(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        return list(value) if isinstance(value, set | frozenset) else vars(value)

    try:
        return dict(json.loads(json.dumps({"peft_type": "LORA", **settings}, default=plain)))
    except (TypeError, ValueError) as error:
        raise AdapterError(f"config must hold only what JSON can: {error}") from error


def _is_float(tensor: object) -> bool:
    return str(getattr(tensor, "dtype", "")).endswith(("float32", "float16"))


def _array(key: object, tensor: Any) -> NDArray[Any]:
    if hasattr(tensor, "detach"):
        try:
            if str(tensor.dtype) == "torch.bfloat16":  # torch cannot hand bfloat16 to NumPy.
                tensor = tensor.float().numpy(force=True).astype(DTYPES["BF16"])
            else:
                tensor = tensor.numpy(force=True)
        except (RuntimeError, TypeError) as error:
            raise AdapterError(f"{key} cannot be copied ({error}); pass whole tensors") from error
    if not isinstance(tensor, np.ndarray) or tensor.dtype not in DTYPES.values():
        found = getattr(tensor, "dtype", type(tensor).__name__)
        raise AdapterError(f"{key} is {found}; expected a float32, float16 or bfloat16 tensor")
    return tensor
