"""Check the shapes of a module's tensors, and count the values that a back end will hold."""

import math

from multigraft.errors import AdapterError
from multigraft.lora.peft.modules import ModuleTensors

_PANEL_ROWS = 64  # a back end may hold a changed row with its neighbours
_VECTOR_COST = 2  # vectors stay in float32


def check_shapes(module: ModuleTensors, model: str) -> None:
    wanted = _wanted(module)
    for role, info in module.tensors.items():
        if role not in wanted:
            raise AdapterError(
                f"{info.name} cannot be applied to {module.target.name} of {model}; use the config "
                "and base it was trained with, or merge it with PEFT and serve that as the model"
            )
        if not info.size or len(info.shape) == 1 < len(wanted[role]):
            raise AdapterError(
                f"{info.name} has shape {info.shape}, as one process's shard does; under "
                "DeepSpeed ZeRO-3 or FSDP, gather the weights before saving"
            )
        if info.shape != wanted[role]:
            at_rank = f" at the config's rank of {module.rank}" if role in module.lora_roles else ""
            raise AdapterError(
                f"{info.name} has shape {info.shape}; {model}{at_rank} needs {wanted[role]}, "
                "so it was made for another model or another config"
            )
    if (token := max(module.tokens, default=-1)) >= module.shape[0]:
        raise AdapterError(
            f"trainable_token_indices holds {token}; expected ids below the {module.shape[0]} "
            f"rows of {module.target.name}"
        )


def count_values(module: ModuleTensors) -> int:
    """An upper bound, since only reading a saved weight shows which of its rows changed."""
    target, roles = module.target, module.tensors.keys()
    length, width = max(module.shape[0], target.weight.shape[0]), math.prod(module.shape[1:])
    if target.kind == "norm":
        return _VECTOR_COST * length * len(roles)
    if target.kind == "parameter":
        return 0
    if target.place:
        return module.rank * (target.place.num_outputs + width)
    if target.experts:
        return len(target.experts) * module.rank * (length + len(target.experts[0]) * width)
    num_rows = _PANEL_ROWS * len({token // _PANEL_ROWS for token in module.tokens})
    if "weight" in roles or (module.scales_input and target.shares_input):
        num_rows = length
    vectors = len(roles & {"magnitude", "bias", "b_bias"}) + 2 * ("ia3" in roles)
    outputs = width if target.kind == "table" or module.scales_input else length
    return module.rank * (length + width) + num_rows * width + _VECTOR_COST * vectors * outputs


def _wanted(module: ModuleTensors) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor that the module can take, by role."""
    target, rank = module.target, module.rank
    wanted = {"bias": target.bias.shape} if target.bias else {}
    if target.kind in ("norm", "parameter"):
        return wanted | {"weight": module.shape}
    outputs, inputs = module.shape
    if target.kind in ("stack", "slice", "part"):
        outputs, inputs = (inputs, outputs) if module.is_swapped else (outputs, inputs)
        rank *= len(target.experts) or 1
        return {"a": (rank, inputs), "b": (outputs, rank)}
    if target.kind == "table":
        wanted |= {"table_a": (rank, outputs), "table_b": (inputs, rank), "magnitude": (inputs,)}
    else:
        wanted |= {"a": (rank, inputs), "b": (outputs, rank), "magnitude": (outputs,)}
    if target.kind in ("linear", "router"):
        wanted |= {
            "b_bias": (outputs,),
            "ia3": (1, inputs) if module.scales_input else (outputs, 1),
        }
    if target.kind != "expert":
        wanted["weight"] = (inputs, outputs) if target.weight.transposed else module.shape
    if module.tokens:
        wanted["tokens"] = (len(module.tokens), inputs)
    return wanted
