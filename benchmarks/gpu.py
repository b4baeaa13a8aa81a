"""Run random weights of Llama-3-8B's shape through `LLM` on a GPU. Nothing is downloaded.

Each result is a share of the card's limit, from its measured bandwidth and matrix peak.
"""

import argparse
import json
import math
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers
from harness.load import NO_SPECULATION
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from triton.testing import do_bench

from multigraft import LLM, SamplingParams

VOCAB, HIDDEN, INNER, LAYERS, HEADS, KV_HEADS = 128256, 4096, 14336, 32, 32, 8
KV_WIDTH = HIDDEN // HEADS * KV_HEADS
MODULES = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KV_WIDTH, HIDDEN),
    "self_attn.v_proj": (KV_WIDTH, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}
LINEARS = {f"model.layers.{i}.{n}": shape for i in range(LAYERS) for n, shape in MODULES.items()}
CONTEXT, STREAMS, RANK = 512, 64, 16
FEW, MANY = 16, 144  # tokens. The steps between them are timed, at contexts around CONTEXT.

BODY_WEIGHTS = sum(map(math.prod, LINEARS.values()))
HEAD_WEIGHTS = VOCAB * HIDDEN
ADAPTER_WEIGHTS = RANK * sum(map(sum, LINEARS.values()))


def noise(outputs: int, inputs: int, size: float = 1.0) -> torch.Tensor:
    values = torch.randn(outputs, inputs, dtype=torch.bfloat16, device="cuda")
    return (values * size / math.sqrt(inputs)).cpu()


def write_model(folder: Path) -> None:
    transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=HIDDEN,
        intermediate_size=INNER,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        max_position_embeddings=8192,
    ).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    norms = ("input_layernorm", "post_attention_layernorm")
    names = ["model.norm", *(f"model.layers.{i}.{n}" for i in range(LAYERS) for n in norms)]
    tensors = {name: torch.ones(HIDDEN, dtype=torch.bfloat16) for name in names}
    tensors |= {name: noise(*shape) for name, shape in LINEARS.items()}
    tensors["model.embed_tokens"] = noise(VOCAB, HIDDEN, math.sqrt(HIDDEN))
    tensors["lm_head"] = noise(VOCAB, HIDDEN, 3)
    save_file(
        {f"{name}.weight": each for name, each in tensors.items()}, folder / "model.safetensors"
    )


def write_adapter(folder: Path) -> None:
    folder.mkdir()
    tensors = {}
    for name, (outputs, inputs) in LINEARS.items():
        tensors[f"base_model.model.{name}.lora_A.weight"] = noise(RANK, inputs)
        tensors[f"base_model.model.{name}.lora_B.weight"] = noise(outputs, RANK, 0.1)
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [name.rpartition(".")[2] for name in MODULES]
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def write_files(folder: Path) -> list[Path]:
    adapters = [folder / f"adapter{index}" for index in range(STREAMS)]
    if not adapters[-1].exists():
        write_model(folder / "model")
        for adapter in adapters:
            write_adapter(adapter)
    return adapters


def probe() -> tuple[float, float]:
    """Bytes/s, by the faster of a copy and a sum, and FLOP/s of a large bfloat16 GEMM."""

    def seconds(function) -> float:
        return do_bench(function, return_mode="median") / 1e3

    source, copy = torch.randn(2, 2**29, device="cuda")
    least = min(seconds(lambda: copy.copy_(source)) / 2, seconds(source.sum))
    a, b = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
    return source.nbytes / least, 2 * 8192**3 / seconds(lambda: a @ b.T)


def timed(llm: LLM, streams: int, length: int, max_tokens: int, adapters, repeat: int) -> float:
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    times = []
    for _ in range(repeat):
        prompts = torch.randint(VOCAB, (streams, length)).tolist()
        start = time.perf_counter()
        outputs = llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
        times.append(time.perf_counter() - start)
        assert all(len(output.outputs[0].token_ids) == max_tokens for output in outputs)
    return statistics.median(times)


def step_seconds(llm: LLM, streams: int, adapters: list[Path] | None, repeat: int) -> float:
    length = CONTEXT - (FEW + MANY) // 2
    timed(llm, streams, length, FEW, adapters, 1)  # loads the adapters
    few, many = (timed(llm, streams, length, count, adapters, repeat) for count in (FEW, MANY))
    return (many - few) / (MANY - FEW)


def least_step_seconds(streams: int, adapted: bool, bandwidth: float, peak: float) -> float:
    shared, own = BODY_WEIGHTS + HEAD_WEIGHTS, adapted * ADAPTER_WEIGHTS
    num_bytes = 2 * (shared + streams * (own + CONTEXT * LAYERS * 2 * KV_WIDTH))
    flops = 2 * streams * (shared + own + CONTEXT * LAYERS * 2 * HIDDEN)
    return max(num_bytes / bandwidth, flops / peak)


def prefill_flops() -> float:
    """In the last layer, only a prompt's last token goes on past attention."""
    tail = HIDDEN * (HIDDEN + 3 * INNER)
    attention = LAYERS * HIDDEN * CONTEXT**2
    return 2 * (CONTEXT * (BODY_WEIGHTS - tail) + tail + HEAD_WEIGHTS + attention)


def report(workload: str, tokens: int, seconds: float, least: float) -> float:
    figures = {"ms": 1e3 * seconds, "tok_s": tokens / seconds, "share": least / seconds}
    print(json.dumps({"workload": workload} | {k: round(v, 3) for k, v in figures.items()}))
    return least / seconds


def measure(folder: Path, options: dict, repeat: int) -> None:
    adapters = write_files(folder)
    bandwidth, peak = probe()
    card = {"GB_s": round(bandwidth / 1e9), "TFLOP_s": round(peak / 1e12)}
    print(json.dumps({"card": torch.cuda.get_device_name()} | card))

    def decode(workload: str, streams: int, chosen: list[Path] | None) -> float:
        least = least_step_seconds(streams, bool(chosen), bandwidth, peak)
        return report(workload, streams, step_seconds(llm, streams, chosen, repeat), least)

    with LLM(folder / "model", device="cuda", dtype="bfloat16", **NO_SPECULATION | options) as llm:
        decode("one stream", 1, None)
        plain = decode("64 streams", STREAMS, None)
        adapted = decode("64 streams, 64 adapters", STREAMS, adapters)
        print(json.dumps({"share with adapters over share without": round(adapted / plain, 3)}))
        seconds = timed(llm, STREAMS, CONTEXT, 1, None, repeat)
        report("prefill", STREAMS * CONTEXT, seconds, STREAMS * prefill_flops() / peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keeps the 22 GB of files for another run")
    parser.add_argument("--options", type=json.loads, default={}, help="of LLM, as JSON")
    parser.add_argument("--repeat", type=int, default=3, help="runs to take the median of")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure(args.folder or Path(folder), args.options, args.repeat)


if __name__ == "__main__":
    main()
