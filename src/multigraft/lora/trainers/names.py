"""Map module names between the trainer's model, whose names the config uses, and ours."""

from collections.abc import Collection, Iterable

from multigraft.model.spec import Names

# A multimodal parent's names in transformers 5 and 4, and the text model's own.
_PARENTS = (
    ("model.language_model.", "model."),
    ("language_model.", ""),
    ("model.text_model.", "model."),  # SmolVLM's in both
)
_MIXTRAL = ".mlp.", ".block_sparse_moe."
_RESPELLINGS = (
    (".attn.", ".self_attn."),  # Tinker's gpt-oss
    (".router.linear.", ".router."),  # Unsloth's gpt-oss
    (".mlp.down_proj.", ".shared_mlp.output_linear."),  # mlx-lm's Granite 4, and next its LFM2
    (".feed_forward.gate_proj.", ".feed_forward.w1."),
    (".feed_forward.down_proj.", ".feed_forward.w2."),
    (".feed_forward.up_proj.", ".feed_forward.w3."),
)


class ModuleNameMap:
    """The paths of an adapter's tensors show which spellings its trainer used."""

    def __init__(
        self, paths: Iterable[str], names: Names, modules: Collection[str], is_causal: bool
    ) -> None:
        theirs = "".join(f"\n{path}" for path in paths)
        bare = None if is_causal else _bare_parent(theirs, names.trunk, modules)
        self.is_bare = bare is not None  # The trainer's model was the trunk, as AutoModel gives it.
        self._parent = bare or next((x for x in _PARENTS if f"\n{x[0]}" in theirs), ("", ""))

        def is_used(old: str, new: str) -> bool:
            if (old, new) == _MIXTRAL:  # Here the other spelling is transformers' own.
                return new not in theirs
            # LoRA on a parameter is saved under the name of the parameter's module.
            return bool(new) and old.removesuffix("weight") in theirs

        self._respellings = [
            (old, new)
            for old, new in (*names.respellings, *_RESPELLINGS)
            if is_used(old, new) and not any(old in f"{module}." for module in modules)
        ]

    def to_engine(self, module: str) -> str:
        return self._rename(module, 0, 1)

    def to_trainer(self, module: str) -> str:
        return self._rename(module, 1, 0)

    def _rename(self, module: str, old: int, new: int) -> str:
        if module.startswith(self._parent[old]):
            module = self._parent[new] + module.removeprefix(self._parent[old])
        for pair in self._respellings:
            module = f"{module}.".replace(pair[old], pair[new])[:-1]
        return module


def _bare_parent(theirs: str, trunk: str, modules: Collection[str]) -> tuple[str, str] | None:
    if f"\n{trunk}" in theirs:
        return None
    children = {x.removeprefix(trunk).partition(".")[0] for x in modules if x.startswith(trunk)}
    for parent in ("", "language_model.", "text_model."):
        if any(f"\n{parent}{child}." in theirs for child in children):
            return parent, trunk
    return None
