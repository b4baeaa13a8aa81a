"""vLLM's `PoolerConfig`, which changes how the base's hidden states are pooled."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from functools import partial
from typing import Any, Final, Self

from multigraft.api.options.flag_values import json_object
from multigraft.api.pooling_params import TASKS
from multigraft.errors import InvalidRequestError
from multigraft.utils import checks

SEQUENCE_TYPES: Final = "CLS", "LAST", "MEAN"
TOKEN_TYPES = "ALL", "STEP"
_RIVALS = (
    ("pooling_type", "seq_pooling_type"),
    ("pooling_type", "tok_pooling_type"),
    ("logit_mean", "logit_bias"),
    ("logit_sigma", "logit_scale"),
)


def _type(name: str, value: object, choices: tuple[str, ...]) -> str:
    if str(value).upper() not in choices:
        raise checks.refuse(name, value, f"one of {', '.join(choices)}")
    return str(value).upper()


def _finite(name: str, value: object) -> float:
    return checks.number(name, value, -1e30, 1e30)


def _factor(name: str, value: object) -> float:
    if math.isclose(number := _finite(name, value), 0, abs_tol=1e-30):
        raise checks.refuse(name, value, "a number other than 0")
    return number


def _unchunked(name: str, value: object) -> None:
    if value:
        raise checks.refuse(name, value, "None, since a long text is not split; split it first")


_CHECKS: Mapping[str, Callable[[str, Any], Any]] = {
    "task": partial(checks.choice, choices=(*TASKS, "score")),
    "pooling_type": partial(_type, choices=SEQUENCE_TYPES + TOKEN_TYPES),
    "seq_pooling_type": partial(_type, choices=SEQUENCE_TYPES),
    "tok_pooling_type": partial(_type, choices=TOKEN_TYPES),
    "dimensions": partial(checks.integer, low=1),
    "step_tag_id": partial(checks.integer, low=0),
    "returned_token_ids": lambda name, value: checks.token_ids(name, value) or None,
    **dict.fromkeys(("use_activation", "normalize", "activation", "softmax"), checks.flag),
    **dict.fromkeys(("logit_mean", "logit_bias"), _finite),
    **dict.fromkeys(("logit_sigma", "logit_scale"), _factor),
    **dict.fromkeys(("enable_chunked_processing", "max_embed_len"), _unchunked),
}


@dataclass(kw_only=True)
class PoolerConfig:
    """None, for any field, leaves the choice to the model's files."""

    task: str | None = None
    pooling_type: str | None = None  # stands for one of the next two
    seq_pooling_type: str | None = None
    tok_pooling_type: str | None = None
    use_activation: bool | None = None
    dimensions: int | None = None
    logit_mean: float | None = None  # A classifier's logits become (logit - mean) / sigma.
    logit_sigma: float | None = None
    step_tag_id: int | None = None
    returned_token_ids: list[int] | None = None
    enable_chunked_processing: bool | None = None
    max_embed_len: int | None = None
    # These are older names for `use_activation`, by the kind of model.
    normalize: bool | None = None
    activation: bool | None = None
    softmax: bool | None = None
    logit_bias: float | None = None  # an older name for `logit_mean`
    logit_scale: float | None = None  # 1 / logit_sigma

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is not None:
                setattr(self, name, _CHECKS[name](f"pooler_config's {name}", value))
        for names in _RIVALS:
            if all(getattr(self, name) is not None for name in names):
                raise InvalidRequestError(f"pooler_config has {' and '.join(names)}; give one")

    @classmethod
    def parse(cls, name: str, value: object) -> Self:
        """From one of these, a dict or JSON."""
        given = asdict(value) if isinstance(value, PoolerConfig) else json_object(name, value)
        known = [each.name for each in fields(cls)]
        if others := given.keys() - known:
            raise checks.refuse(f"a key of {name}", min(others), f"one of {', '.join(known)}")
        return cls(**given)

    def to_json(self) -> str | None:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return json.dumps(given) if given else None
