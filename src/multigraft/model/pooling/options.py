"""Apply vLLM's `runner`, `convert` and `pooler_config` to the base's pooler."""

import logging
from dataclasses import replace

import numpy as np

from multigraft.api.engine_config import EngineConfig
from multigraft.api.options.pooler_config import SEQUENCE_TYPES, TOKEN_TYPES, PoolerConfig
from multigraft.errors import ModelError
from multigraft.model.model import Model
from multigraft.model.pooling.checkpoints import configured_classifier, read_head
from multigraft.model.pooling.labels import classifier
from multigraft.model.pooling.pooler import Dense, Pooler
from multigraft.utils import checks

logger = logging.getLogger("multigraft")

_CONVERSIONS = {
    **dict.fromkeys(("embed", "token_embed"), "embed"),
    **dict.fromkeys(("classify", "score", "token_classify"), "classify"),
}


def with_pooling_options(model: Model, config: EngineConfig) -> Model:
    given, generates = config.pooler, model.pooler.generates
    if "generate" in (config.runner, config.task) and not generates:
        raise ModelError(f"{config.model} has no LM head, so it cannot generate; leave runner out")
    conversion = config.conversion or _CONVERSIONS.get(given.task or "")
    model = _converted(model, conversion)
    if given.returned_token_ids:
        model = _with_columns(model, given.returned_token_ids)
    pooler = _with_method(model.pooler, given, conversion == "reward")
    pooler = _with_activation(pooler, given)
    if given.dimensions:
        if pooler.kind != "embed":
            raise checks.refuse("pooler_config's dimensions", given.dimensions, "None for labels")
        width = pooler.width or model.spec.hidden_size
        checks.integer("pooler_config's dimensions", given.dimensions, 1, width)
        pooler = replace(pooler, dimensions=given.dimensions)
    pooler = replace(pooler, generates=generates and not config.pools)
    if pooler.refusal and not pooler.generates:
        raise ModelError(f"{config.model}: {pooler.refusal}")
    return replace(model, pooler=pooler, head=(*model.head, *_calibration(pooler, given)))


def _converted(model: Model, conversion: str | None) -> Model:
    is_classifier = model.pooler.kind != "embed"
    if conversion == "embed" and is_classifier:
        return replace(model, pooler=Pooler(), head=())
    if conversion not in ("classify", "reward") or is_classifier:
        return model
    if model.head_tensors:
        pooler = configured_classifier(model.settings)
        head = read_head(model.head_tensors, model.spec.hidden_size, pooler.width)
        return replace(model, pooler=pooler, head=head)
    if conversion == "reward":
        return replace(model, pooler=replace(model.pooler, use_activation=False))
    logger.warning("%s has no classifier's head, so only adapters classify.", model.name)
    return model


def _with_columns(model: Model, ids: list[int]) -> Model:
    """Some of a classifier's outputs, or else these tokens' logits, as Math-Shepherd gives."""
    pooler, name = model.pooler, "pooler_config's returned_token_ids"
    if pooler.kind == "embed":
        if not pooler.generates:
            raise ModelError(f"{name} needs a classifier or an LM head; {model.name} has neither")
        tokens = tuple(checks.token_ids(name, ids, model.spec.vocab_size))
        pooler = replace(classifier({}, len(ids), "token_classify"), answer_tokens=tokens)
        return replace(model, pooler=pooler, head=())
    chosen = np.equal.outer(checks.token_ids(name, ids, pooler.width), range(pooler.width))
    pooler = replace(pooler, width=len(ids), labels=tuple(pooler.labels[index] for index in ids))
    return replace(model, pooler=pooler, head=(*model.head, Dense(chosen.astype(np.float32))))


def _with_method(pooler: Pooler, given: PoolerConfig, is_reward: bool) -> Pooler:
    chosen = given.pooling_type or given.seq_pooling_type
    if pooler.kind != "embed":
        if given.task == "token_classify" or chosen in TOKEN_TYPES or (is_reward and not chosen):
            pooler = replace(pooler, kind="token_classify", method="ALL")
        elif given.task in ("classify", "score") or chosen:
            method = "LAST" if pooler.method == "ALL" else pooler.method
            pooler = replace(pooler, kind="classify", method=method)
    for method in SEQUENCE_TYPES:
        if method == chosen and pooler.kind != "token_classify":
            pooler = replace(pooler, method=method)
    if "ALL" in (given.pooling_type, given.tok_pooling_type):
        return replace(pooler, step_tag_id=None)
    return pooler if given.step_tag_id is None else replace(pooler, step_tag_id=given.step_tag_id)


def _with_activation(pooler: Pooler, given: PoolerConfig) -> Pooler:
    is_embedding = pooler.kind == "embed"
    older = (given.normalize,) if is_embedding else (given.activation, given.softmax)
    if (wanted := next((x for x in (given.use_activation, *older) if x is not None), None)) is None:
        return pooler
    activation = "normalize" if is_embedding else pooler.activation
    return replace(pooler, use_activation=wanted, activation=activation)


def _calibration(pooler: Pooler, given: PoolerConfig) -> list[Dense]:
    mean = given.logit_mean or given.logit_bias or 0
    scale = given.logit_scale or 1 / (given.logit_sigma or 1)
    if (mean, scale) == (0, 1):
        return []
    if pooler.kind == "embed":
        raise ModelError(
            "pooler_config's logit_mean, logit_bias, logit_sigma and logit_scale need a classifier "
            "as the model, and this one gives embeddings; leave them out"
        )
    weight = np.eye(pooler.width, dtype=np.float32) * scale
    return [Dense(weight, np.full(pooler.width, -mean * scale, np.float32))]
