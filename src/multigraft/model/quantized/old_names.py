"""Find the weights that AutoGPTQ saved under a name of its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from multigraft.errors import ModelError
from multigraft.model.checkpoint import PICKLED, SAFETENSORS, CheckpointFormat
from multigraft.model.files.json_file import read_json

_OPTIONS = "quantize_config.json"


def find_old_format(
    folder: Path, fetch: Callable[[Sequence[str]], object] = lambda _: None
) -> CheckpointFormat | None:
    fetch([_OPTIONS])
    if not (folder / _OPTIONS).is_file():
        return None
    options = read_json(folder / _OPTIONS, ModelError)
    usual = f"gptq_model-{options.get('bits')}bit-{options.get('group_size')}g"
    stem = str(options.get("model_file_base_name") or usual)
    # Early releases have one file, with a name that only their model card gives.
    present = [path.name for path in folder.glob("[!.]*.safetensors") if "-of-" not in path.name]
    names = [(SAFETENSORS, f"{stem}.safetensors")]
    names += [(PICKLED, f"{stem}.bin")] if find_spec("torch") else []
    names += [(SAFETENSORS, present[0])] if len(present) == 1 else []
    for kind, name in names:
        if name.isprintable() and Path(name).name == name and "*" not in name:
            found = replace(kind, single=name, index=f"{name}.index.json")
            fetch([found.single, found.index])
            fetch(found.files(folder))
            if found.is_in(folder):
                return found
    return None
