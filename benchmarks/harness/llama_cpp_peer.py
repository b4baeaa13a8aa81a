"""llama.cpp's side of the benchmarks, which runs in an environment of its own.

    llama_cpp_peer.py convert MODEL_FOLDER TARGET bf16|f16 [ADAPTER_FOLDER]
    llama_cpp_peer.py quantize SOURCE TARGET Q4_K_M|Q8_0|...
    llama_cpp_peer.py serve MODEL --port PORT --context TOKENS [--adapter FILE] [--repack]

The converter knows SmolLM2's architecture and tokenizer, and shares no code with our reader.
"""

import argparse
import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest.mock import patch

import gguf
import llama_cpp
import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

DTYPES = {"bf16": ml_dtypes.bfloat16, "f16": np.float16}


def pair_rotary_rows(name: str, weight: np.ndarray, head_size: int) -> np.ndarray:
    """llama.cpp rotates neighbouring rows of a head, where transformers rotates its halves."""
    if "q_proj" not in name and "k_proj" not in name:
        return weight
    halves = weight.reshape(-1, 2, head_size // 2, weight.shape[1])
    return halves.swapaxes(1, 2).reshape(weight.shape)


def add_model(writer: gguf.GGUFWriter, config: dict, dtype: str) -> None:
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{dtype.upper()}"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_vocab_size(config["vocab_size"])


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    texts = {index: text for text, index in tokenizer["model"]["vocab"].items()} | added
    kinds = dict.fromkeys(texts, gguf.TokenType.NORMAL)
    kinds |= dict.fromkeys(added, gguf.TokenType.CONTROL)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([texts.get(index, f"[PAD{index}]") for index in range(size)])
    writer.add_token_types([kinds.get(index, gguf.TokenType.UNUSED) for index in range(size)])
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def convert(source: str, target: str, dtype: str, adapter: str | None = None) -> None:
    """Write the model, or the adapter if one is given."""
    config = json.loads(Path(source, "config.json").read_text())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    writer, tensors = gguf.GGUFWriter(target, "llama"), {}
    if adapter:
        settings = json.loads(Path(adapter, "adapter_config.json").read_text())
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, settings["lora_alpha"])
        for key, weight in load_file(Path(adapter, "adapter_model.safetensors")).items():
            module, matrix, _ = key.removeprefix("base_model.model.").rsplit(".", 2)
            rows = pair_rotary_rows(module, weight, head_size) if matrix == "lora_B" else weight
            tensors[f"{names.get_name(module)}.weight.{matrix.lower()}"] = rows
    else:
        add_model(writer, config, dtype)
        add_tokenizer(writer, Path(source), config["vocab_size"])
        for path in sorted(Path(source).glob("*.safetensors")):
            for name, weight in load_file(path).items():
                tensors[names.get_name(name, [".weight"])] = pair_rotary_rows(
                    name, weight, head_size
                )
    for name, weight in tensors.items():
        if weight.ndim == 1:
            writer.add_tensor(name, weight.astype(np.float32))
        else:
            raw = np.ascontiguousarray(weight, DTYPES[dtype]).view(np.uint8)
            writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType[dtype.upper()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source: str, target: str, name: str) -> None:
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{name}")
    params.nthread = len(os.sched_getaffinity(0))
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), params):
        raise SystemExit(f"{source} could not be quantized")


def complete(model: llama_cpp.Llama, prompt: list[int], count: int) -> list[int]:
    model.reset()
    tokens: list[int] = []
    for _ in range(count):
        model.eval(tokens[-1:] or prompt)
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        tokens.append(int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax()))
    return tokens


def serve(*arguments: str) -> None:
    """Answer `load.send`, one request at a time, with only the count of the tokens."""
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--context", type=int, required=True, help="in tokens")
    parser.add_argument("--adapter", help="which every request gets")
    parser.add_argument("--repack", action="store_true", help="interleave the weights' rows")
    args, _ = parser.parse_known_args(arguments)
    params, threads = llama_cpp.llama_model_default_params(), len(os.sched_getaffinity(0))
    params.use_extra_bufts = args.repack  # `Llama` has no argument for this.
    with patch("llama_cpp.llama_cpp.llama_model_default_params", return_value=params):
        model = llama_cpp.Llama(
            args.model,
            lora_path=args.adapter,
            n_ctx=args.context,
            flash_attn=True,
            use_mmap=False,  # Allocated memory can have huge pages.
            n_threads=threads,
            n_threads_batch=threads,
            verbose=False,
        )

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.end_headers()

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            tokens = complete(model, body["prompt"], body["max_tokens"])
            self.do_GET()
            last = {"tokens": tokens, "usage": {"completion_tokens": len(tokens)}}
            self.wfile.write(f"data: {json.dumps(last)}\n".encode())

    HTTPServer(("127.0.0.1", args.port), Handler).serve_forever()


if __name__ == "__main__":
    {"convert": convert, "quantize": quantize, "serve": serve}[sys.argv[1]](*sys.argv[2:])
