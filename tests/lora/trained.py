"""Adapters that PEFT writes for the small models, each beside the live model that wrote it."""

import copy
import random
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

from multigraft import LLM
from tests.model.small import auto_class, random_module, save_tokenizer
from tests.oracle import all_tokens, largest_error, scored_greedy

VOCAB_SIZE = 336  # of every base here, and more than the tokenizer has


@dataclass
class Trained:
    live: peft.PeftModel
    path: Path
    vocab_size: int

    @property
    def prompt(self):
        """The prompt has the tokens that the tests train, and the vocabulary's last tokens."""
        tokens = [3, 70, 9, *range(self.vocab_size - 4, self.vocab_size)]
        return {"prompt_token_ids": tokens + random.Random(0).choices(range(256), k=17)}

    def logprobs(self, output):
        with torch.no_grad():
            logits = self.live(torch.tensor([all_tokens(output)[:-1]])).logits[0]
        return logits.double().log_softmax(-1).numpy()

    def error(self, llm, adapter=None):
        [output] = scored_greedy(llm, [self.prompt], [adapter or self.path], max_tokens=3)
        return largest_error(output, self.logprobs(output))


class Family:
    vocab_size = VOCAB_SIZE

    def __init__(self, name, folder, **changes):
        self.name, self.folder, self.count = name, folder, 0
        self.path = folder / "base"
        torch.manual_seed(0)
        module = _gpt2() if name == "gpt2" else random_module(name, **changes)
        _resize(module, VOCAB_SIZE)
        module.save_pretrained(self.path)
        save_tokenizer(self.path)
        self.module = auto_class(module.config).from_pretrained(self.path).eval()

    def open(self, dtype):
        options = {"num_threads": 1, "max_model_len": 64, "max_logprobs": -1}
        return LLM(self.path, dtype=dtype, enable_prefix_caching=False, **options)

    def train(self, added=0, ia3=False, saving=None, **options):
        """Every trainable tensor moves off its initial value."""
        torch.manual_seed(self.count)
        module = copy.deepcopy(self.module)
        if added:
            _resize(module, self.vocab_size + added)
        options = copy.deepcopy(options)  # PEFT edits its lists
        usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
        self.count += 1
        path = self.folder / f"adapter{self.count}"
        with warnings.catch_warnings(action="ignore"):
            config = peft.IA3Config(**options) if ia3 else peft.LoraConfig(**usual | options)
            live = peft.get_peft_model(module, config).eval()
            for name, parameter in live.named_parameters():
                if parameter.requires_grad:
                    is_vector = parameter.ndim == 1 or "ia3" in name
                    parameter.data += torch.randn_like(parameter) * (0.2 if is_vector else 0.05)
            live.save_pretrained(path, **saving or {})
        return Trained(live, path, self.vocab_size + added)

    def distance(self, trained):
        """The largest difference from the base's logits, on tokens that both know."""
        size = min(self.vocab_size, trained.vocab_size)
        tokens = torch.tensor([[t for t in trained.prompt["prompt_token_ids"] if t < size]])
        with torch.no_grad():
            base, own = (each(tokens).logits[0, :, :size] for each in (self.module, trained.live))
        return np.abs((base.log_softmax(-1) - own.log_softmax(-1)).numpy()).max()


class QuantizedFamily(Family):
    """The engine serves `quantized`, and PEFT trains over the same weights as floats."""

    def __init__(self, quantized, dequantized, folder):
        self.path, self.folder, self.count = quantized, folder, 0
        self.module = transformers.AutoModelForCausalLM.from_pretrained(dequantized).eval()
        self.vocab_size = self.module.config.vocab_size


def _gpt2():
    config = transformers.GPT2Config(
        vocab_size=VOCAB_SIZE, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    module = transformers.GPT2LMHeadModel(config)
    for parameter in module.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    return module


def _resize(module, size):
    before = len(module.get_input_embeddings().weight)
    module.resize_token_embeddings(size, mean_resizing=False)
    tables = [each for name, each in module.named_modules() if name.endswith("tokens_per_layer")]
    for layer in (module.get_input_embeddings(), module.get_output_embeddings(), *tables):
        layer.weight.data[before:].normal_(std=0.2)


def assert_equal_to_peft(family, adapters):
    """In float32, from files and from live models. Each adapter must also change the answer."""
    with family.open("float32") as llm:
        errors = {name: each.error(llm) for name, each in adapters.items()}
        for name, each in adapters.items():
            llm.load_adapter(name, each.live)
            errors[f"live {name}"] = each.error(llm, name)
    assert {name: error for name, error in errors.items() if not error < 1e-3} == {}, errors
    idle = [name for name, each in adapters.items() if not family.distance(each) > 0.05]
    assert idle == [], idle
