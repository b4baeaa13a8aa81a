"""Name what an adapter uses beyond plain LoRA."""

from collections.abc import Iterable, Iterator

from multigraft.lora.peft.modules import ModuleTensors

WITHOUT_STRENGTH = frozenset({"dora", "ia3", "norms", "added_tokens", "fewer_tokens"})
_FEATURES_BY_ROLE = {
    "b_bias": "lora_bias",
    "bias": "bias",
    "ia3": "ia3",
    "magnitude": "dora",
    "table_a": "embedding",
    "tokens": "trainable_token_indices",
}
_FEATURES_BY_KIND = dict.fromkeys(("expert", "stack", "slice"), "experts") | {"router": "routers"}


def features_of(modules: Iterable[ModuleTensors], lm_head: str | None = None) -> Iterator[str]:
    for module in modules:
        target, roles = module.target, module.tensors
        yield from (feature for role, feature in _FEATURES_BY_ROLE.items() if role in roles)
        if target.kind in _FEATURES_BY_KIND:
            yield _FEATURES_BY_KIND[target.kind]
        if module.rank and target.name == lm_head:
            yield "head"
        if module.is_saved:
            yield "modules_to_save"
        if target.kind == "norm" and "weight" in roles:
            yield "norms"
