"""A model's files in each quantized format, written on first use."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from harness.make_adapters import FOLDER
from harness.shape import model_folder

LARGER_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # whose widths suit K-quants
# These have no file: the engine makes them as it loads 16-bit weights.
AT_LOAD = ("int8", "int4", "bitsandbytes")
GGUF = ("Q8_0", "Q6_K", "Q5_K_M", "Q5_0", "Q4_K_M", "Q4_1", "Q4_0", "IQ4_XS")
SAFETENSORS = ("NF4", "FP4", "AWQ", "GPTQ", "FP8", "NVFP4", "MXFP4")
FORMATS = ("bf16", *AT_LOAD, *GGUF, *SAFETENSORS)
LLAMA_CPP_PACKAGES = ["llama-cpp-python", "gguf", "ml_dtypes", "safetensors"]


def environment(folder: Path, *installs: list[str]) -> Path:
    """Return the Python of a virtual environment, making it on first use."""
    python = folder / "bin/python"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in installs:
            subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
        (folder / "ready").touch()
    return python


def llama_cpp(*arguments: object) -> list:
    python = environment(FOLDER / "llama-cpp", LLAMA_CPP_PACKAGES)
    return [python, Path(__file__).with_name("llama_cpp_peer.py"), *arguments]


def ensure(model: str, name: str, command: Callable[[Path], list]) -> Path:
    """A writer that is interrupted leaves nothing under the final name."""
    path = FOLDER / f"formats-{Path(model).name}" / name
    if not path.exists():
        print(f"Writing {path}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            done = subprocess.run(command(Path(folder, name)), capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(done.stderr)
            Path(folder, name).rename(path)
    return path


def ensure_gguf(model: str, name: str) -> Path:
    """`name` is one of llama.cpp's, or bf16 or f16."""

    def command(target: Path) -> list:
        if name in GGUF:
            return llama_cpp("quantize", ensure_gguf(model, "bf16"), target, name)
        return llama_cpp("convert", model_folder(model), target, name)

    return ensure(model, f"{name}.gguf", command)


def engine_options(model: str, name: str) -> dict[str, str]:
    """The arguments with which `LLM` serves the model in this format."""
    if name in GGUF:
        return {"model": str(ensure_gguf(model, name))}
    if name in SAFETENSORS:
        script = [sys.executable, Path(__file__).with_name("quantizers.py"), model_folder(model)]
        return {"model": str(ensure(model, name, lambda target: [*script, target, name]))}
    return {"model": model} | ({"quantization": name} if name in AT_LOAD else {})
