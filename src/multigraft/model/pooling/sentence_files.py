"""Read the files in which sentence-transformers describes an embedding model or a cross-encoder."""

import io
import json
import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from multigraft.errors import InvalidRequestError, ModelError
from multigraft.model.files.json_file import parse_json, parse_object
from multigraft.model.files.safetensors_header import parse_header, read_header
from multigraft.model.files.stored import DTYPES
from multigraft.model.pooling.labels import classifier, torch_activation
from multigraft.model.pooling.pooler import Dense, Floats, Head, Method, Pooler
from multigraft.model.spec import Spec
from multigraft.utils import checks

MODULES = "modules.json"
_MODEL, _INPUT = "config_sentence_transformers.json", "sentence_bert_config.json"
_TOKENIZER, _WEIGHTS = "tokenizer_config.json", "model.safetensors"
TOP_FILES = MODULES, _MODEL, _INPUT
_KINDS = "Transformer", "Pooling", "Dense", "Normalize", "Dropout", "LogitScore"
_ORDER = r"Transformer( Pooling( Dense)*( Normalize)*| LogitScore)?"
_MAX_MODULES = 16
# Each mode's name, its key before version 5.4, and its method.
_MODES: Mapping[str, tuple[str, Method]] = {
    "cls": ("pooling_mode_cls_token", "CLS"),
    "max": ("pooling_mode_max_tokens", "MAX"),
    "mean": ("pooling_mode_mean_tokens", "MEAN"),
    "mean_sqrt_len_tokens": ("pooling_mode_mean_sqrt_len_tokens", "MEAN_SQRT_LEN"),
    "weightedmean": ("pooling_mode_weightedmean_tokens", "WEIGHTED_MEAN"),
    "lasttoken": ("pooling_mode_lasttoken", "LAST"),
}
# These would make the library load another model or other tokens than the folder's own.
_INPUT_OPTIONS = (
    *("config_args", "config_kwargs", "tokenizer_args", "processor_kwargs"),
    *("tokenizer_name_or_path", "query_expansion"),
)
_PADDING = {"padding", "padding_side", "pad_to_multiple_of", "return_tensors", "trust_remote_code"}

Files = Mapping[str, bytes]  # by their paths in the folder, with "/"


def file_names(modules: bytes) -> list[str]:
    """The files that go with this modules.json, itself included. Some may not exist."""
    names = [*TOP_FILES, _TOKENIZER]
    for kind, prefix in _modules(modules)[1:]:
        names += [f"{prefix}config.json", *[prefix + _WEIGHTS] * (kind == "Dense")]
    return names


def read_sentence_files(files: Files, spec: Spec, trained: Pooler | None) -> tuple[Pooler, Head]:
    """The pooler, and its Dense modules. An error begins with the name of a file.

    `trained` is the pooler of a classifier's own head, if the weights have one. With LogitScore,
    the head is left for the caller to make from the pooler's `answer_tokens`.
    """
    pooler, head = trained, list[Dense]()
    for kind, prefix in _modules(files[MODULES])[1:]:
        if (name := f"{prefix}config.json") not in files and kind != "Normalize":
            raise ModelError(f"{name} is missing, and {MODULES} calls for it; copy that folder too")
        config = parse_object(name, files.get(name))
        with _about(name):
            if kind == "Pooling":
                pooler = _pooling(config)
            elif kind == "LogitScore":
                pooler = _logit_score(config, spec.vocab_size)
            elif pooler and kind == "Normalize":
                _expect(config, "module_input_name", "sentence_embedding")
                _expect(config, "module_output_name", "sentence_embedding")
                pooler = replace(pooler, activation="normalize")
            elif pooler:
                head.append(_dense(config, files, prefix, pooler.width or spec.hidden_size))
                pooler = replace(pooler, width=len(head[-1].weight))
                if config.get("module_output_name") == "scores":
                    scores = classifier({}, pooler.width)
                    pooler = replace(scores, method=pooler.method, pools_prompt=pooler.pools_prompt)
    if not pooler:
        raise ModelError(f"{MODULES} has no Pooling module, and the weights have no classifier")
    model, inputs, tokenizer = (parse_object(x, files.get(x)) for x in (_MODEL, _INPUT, _TOKENIZER))
    with _about(_MODEL):
        pooler = _with_model_config(pooler, model)
    with _about(_INPUT):
        return _with_input_config(pooler, inputs, tokenizer.get("model_max_length")), tuple(head)


def _modules(data: bytes) -> list[tuple[str, str]]:
    """Each module's class, and the prefix of its files."""
    listed = parse_json(MODULES, data)
    with _about(MODULES):
        if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
            raise ModelError("expected a list of modules")
        if len(listed) > _MAX_MODULES:
            raise ModelError(f"it has {len(listed)} modules; expected at most {_MAX_MODULES}")
        found = [module for each in listed if (module := _module(each))[0] != "Dropout"]
        if not re.fullmatch(_ORDER, order := " ".join(kind for kind, _ in found)):
            raise ModelError(
                f"the order {order!r} is not supported; expected Transformer, then either Pooling "
                "with any Dense and Normalize, or LogitScore"
            )
        return found


def _module(entry: Mapping[str, Any]) -> tuple[str, str]:
    name, path = str(entry.get("type")), entry.get("path") or ""
    package, _, kind = name.rpartition(".")
    if package.partition(".")[0] != "sentence_transformers" or kind not in _KINDS:
        raise ModelError(
            f"the module {name[:200]!r} is not supported, and a repository's code is never run; "
            f"these of sentence-transformers are: {', '.join(_KINDS)}"
        )
    if kind == "Transformer":
        if path not in ("", "."):
            raise checks.refuse("the Transformer's path", path, '""; move its files up a folder')
    elif not isinstance(path, str) or not re.fullmatch(r"\w[\w. -]{0,99}", path):
        raise checks.refuse(f"the path of {kind}", path, "the name of a folder beside this file")
    return kind, f"{path}/"


def _pooling(config: Mapping[str, Any]) -> Pooler:
    older = [mode for mode, (key, _) in _MODES.items() if config.get(key)]
    modes = config.get("pooling_mode") or older or "mean"
    if isinstance(modes, list) and len(modes) > 1:
        raise checks.refuse("pooling_mode", modes, "one mode, since several are not supported")
    mode = checks.choice("pooling_mode", modes[0] if isinstance(modes, list) else modes, _MODES)
    pools_prompt = checks.flag("include_prompt", config.get("include_prompt", True))
    return Pooler(
        generates=False, method=_MODES[mode][1], activation="identity", pools_prompt=pools_prompt
    )


def _logit_score(config: Mapping[str, Any], vocab_size: int) -> Pooler:
    keys = ["true_token_id", *["false_token_id"] * (config.get("false_token_id") is not None)]
    tokens = tuple(checks.integer(key, config.get(key), 0, vocab_size - 1) for key in keys)
    return replace(classifier({}, 1), answer_tokens=tokens)


def _dense(config: Mapping[str, Any], files: Files, prefix: str, inputs: int) -> Dense:
    _expect(config, "module_input_name", "sentence_embedding")
    _expect(config, "module_output_name", "sentence_embedding", "scores")
    _expect(config, "use_residual", False)
    if (name := prefix + _WEIGHTS) not in files:
        raise ModelError(f"{name} is missing; save the model again, with safe_serialization=True")
    outputs = checks.integer("out_features", config.get("out_features"), 1)
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (outputs, inputs)}
    shapes |= {"linear.bias": (outputs,)} if config.get("bias", True) else {}
    tensors = _tensors(name, files[name], shapes)
    function = config.get(key := "activation_function", "torch.nn.Tanh")
    activation = torch_activation(key, function)
    return Dense(tensors["linear.weight"], tensors.get("linear.bias"), activation)


def _tensors(name: str, data: bytes, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Floats]:
    def error(damage: str) -> ModelError:
        return ModelError(f"{name} {damage}")

    entries = parse_header(read_header(io.BytesIO(data), error, 2**16), error)
    if (found := {each.name: each.shape for each in entries if each.dtype in DTYPES}) != shapes:
        raise error(f"has the floats {reprlib.repr(found)}; expected {shapes}")
    return {
        key: np.ndarray(shape, DTYPES[dtype], data, start).astype(np.float32)
        for key, dtype, shape, start in entries
        if key in shapes
    }


def _with_model_config(pooler: Pooler, config: Mapping[str, Any]) -> Pooler:
    _expect(config, "model_type", "SentenceTransformer", "CrossEncoder")
    prompts, default = config.get("prompts") or {}, config.get("default_prompt_name")
    if not isinstance(prompts, dict) or not all(isinstance(p or "", str) for p in prompts.values()):
        raise checks.refuse("prompts", prompts, "a text for each name")
    _expect(config, "default_prompt_name", *prompts)
    texts = tuple((name, text or "") for name, text in prompts.items())
    pooler = replace(pooler, prompts=texts, default_prompt_name=default)
    if pooler.kind != "embed":
        name = config.get("activation_fn")
        activation = torch_activation("activation_fn", name) if name else pooler.activation
        return replace(pooler, activation=activation)
    if (size := config.get("truncate_dim")) is None:
        return pooler
    return replace(pooler, truncate_dim=checks.integer("truncate_dim", size, 1))


def _with_input_config(pooler: Pooler, config: Mapping[str, Any], longest: object) -> Pooler:
    """Since version 5.4, the length is saved as the tokenizer's, which is huge if it is unset."""
    processing = dict(_section(config, "processing_kwargs"))
    template = _section(processing, "chat_template")
    processing.pop("chat_template", None)
    options = {key: config.get(key) for key in _INPUT_OPTIONS}
    options |= {f"processing_kwargs.{key}": processing.get(key) for key in ("common", "text")}
    for key, value in options.items():
        if value and not (isinstance(value, dict) and value.keys() <= _PADDING):
            raise checks.refuse(key, value, "None, as no other is supported")
    length = longest if type(longest) is int and 0 < longest < 2**31 else None
    if (given := config.get("max_seq_length")) is not None:
        length = checks.integer("max_seq_length", given, 1)
    is_chat = "message" in _section(config, "modality_config")
    return replace(
        pooler,
        max_seq_length=length,
        do_lower_case=checks.flag("do_lower_case", config.get("do_lower_case") or False),
        chat_template_kwargs=json.dumps(template, sort_keys=True) if is_chat else None,
    )


def _section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    if not isinstance(section := config.get(key) or {}, dict):
        raise checks.refuse(key, section, "an object")
    return section


def _expect(config: Mapping[str, Any], key: str, *values: object) -> None:
    if config.get(key) not in (None, *values):
        raise checks.refuse(key, config[key], " or ".join(map(repr, values or [None])))


@contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except (InvalidRequestError, ModelError) as error:
        raise ModelError(f"{name}: {error}") from error
