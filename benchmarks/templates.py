"""Print a chat's CPU time and the engine's memory when every adapter has its own chat template.

Each row is a fresh process on a tiny random Llama, where the template's share is largest.
Both figures include child processes. Memory is the proportional set size, so this needs Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
from random_model import write_model
from safetensors.numpy import save_file

from multigraft import LLM, SamplingParams

WIDTH = 64
CONFIG = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": True,
}
TEMPLATE = (Path(__file__).parents[1] / "examples/hermes.jinja").read_text()
CHAT = [{"role": "user", "content": "Hello"}]
ROWS = {
    "one": "one template for all",
    "own": "a template each",
    "trainer": "and tokenizer files",
}


def write_adapter(folder: Path, number: int, row: str, model: Path) -> None:
    rng, module = np.random.default_rng(number), "base_model.model.model.layers.{}.self_attn.q_proj"
    tensors = {
        f"{module.format(layer)}.lora_{half}.weight": rng.standard_normal(size, np.float32) / 8
        for layer in range(2)
        for half, size in (("A", (4, WIDTH)), ("B", (WIDTH, 4)))
    }
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["q_proj"]}
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(f"{0 if row == 'one' else number:04}{TEMPLATE}")
    if row == "trainer":
        for name in ("tokenizer.json", "tokenizer_config.json"):
            os.link(model / name, folder / name)


def cpu_seconds() -> float:
    own = psutil.Process()
    children = sum(sum(child.cpu_times()[:4]) for child in own.children(recursive=True))
    return time.process_time() + sum(own.cpu_times()[2:4]) + children


def measure(root: Path, row: str) -> None:
    first, *adapters = sorted((root / row).iterdir())
    params = SamplingParams(temperature=0, max_tokens=1)
    with LLM(root / "model", num_threads=1) as llm:
        llm.chat(CHAT, params, lora_request=first, use_tqdm=False)  # starts a template process
        milliseconds = []
        for _ in range(2):
            started = cpu_seconds()
            for adapter in adapters:
                [output] = llm.chat(CHAT, params, lora_request=adapter, use_tqdm=False)
                assert output.prompt[:4] == ("0000" if row == "one" else adapter.name)
            milliseconds.append(1000 * (cpu_seconds() - started) / len(adapters))
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        megabytes = sum(each.memory_full_info().pss for each in processes) / 1e6
    figures = "".join(f"{each:14.1f}" for each in milliseconds)
    print(f"{ROWS[row]:22}{figures}{megabytes:12.0f}{len(processes):11}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapters", type=int, default=1000)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure(Path(args.measure[0]), args.measure[1])
        return
    heads = f"{'first use, ms':>14}{'steady, ms':>14}{'memory, MB':>12}{'processes':>11}"
    print(f"{f'{args.adapters} adapters':22}{heads}", flush=True)
    with TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_model(root / "model", CONFIG)
        for row in ROWS:
            for number in range(args.adapters + 1):
                write_adapter(root / row / f"{number:04}", number, row, root / "model")
            subprocess.run([sys.executable, __file__, "--measure", scratch, row], check=True)


if __name__ == "__main__":
    main()
