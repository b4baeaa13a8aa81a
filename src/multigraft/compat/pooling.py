"""Pooling as any release of vLLM spells it: old parameters, and tensors for outputs."""

from typing import Any, Self

import numpy as np

from multigraft.api import pooling_params
from multigraft.api.pooling_outputs import PoolingOutput, PoolingRequestOutput
from multigraft.api.sampling_params import RequestOutputKind
from multigraft.compat.arguments import check_names
from multigraft.utils import checks

TOKENIZE_KEYWORDS = "truncate_prompt_tokens", "tokenization_kwargs"
_OLD_ACTIVATIONS = "normalize", "activation", "softmax"
# None of these changes an output.
_IGNORED = "additional_data", "requires_token_ids", "skip_reading_prefix_cache", "output_kind"


class PoolingParams(pooling_params.PoolingParams):
    normalize: bool | None = None
    activation: bool | None = None
    softmax: bool | None = None
    output_kind = RequestOutputKind.FINAL_ONLY

    def __init__(self, **values: Any) -> None:
        names = [*self.__dataclass_fields__]
        own = {name: values.pop(name) for name in names if name in values}
        check_names(values, (*_OLD_ACTIVATIONS, *_IGNORED), names)
        vars(self).update({name: values[name] for name in _OLD_ACTIVATIONS if name in values})
        if own.get("task") == "score":  # It was the task of a classifier with one output.
            own["task"] = "classify"
        super().__init__(**own)

    def checked_copy(self) -> Self:
        """A program may have set an old name after it made these."""
        copy = super().checked_copy()
        copy.use_activation = self._use_activation()
        return copy

    def _use_activation(self) -> bool | None:
        for name in _OLD_ACTIVATIONS:
            if (value := getattr(self, name)) is not None:
                return checks.flag(name, value)
        return self.use_activation


class _Tensor(np.ndarray[Any, Any]):
    """An array with the methods by which programs take a tensor to the host."""

    def cpu(self) -> Self:
        return self

    detach = float = cpu

    def numpy(self) -> np.ndarray[Any, Any]:
        return np.asarray(self)


def with_tensor(output: PoolingRequestOutput[PoolingOutput]) -> PoolingRequestOutput[PoolingOutput]:
    """A program that has PyTorch may compute with the data, as with vLLM's."""
    try:
        import torch
    except ImportError:
        output.outputs.data = output.outputs.data.view(_Tensor)
    else:
        output.outputs.data = torch.from_numpy(output.outputs.data)
    return output
