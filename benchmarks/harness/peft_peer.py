"""PEFT as a peer: it classifies in mixed batches, and gives the loss of one adapter at a time."""

import os
import time
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

DTYPES = "float32", "bfloat16"

BATCH_SIZES = 4, 8, 16, 32


class PeftClassifiers:
    """Each row of a batch has its own adapter and head."""

    def __init__(self, model: str, folders: list[Path], num_labels: int) -> None:
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        base = AutoModelForSequenceClassification.from_pretrained(
            model, dtype=torch.float32, num_labels=num_labels, use_cache=False
        )
        first, *others = folders
        self.model = PeftModel.from_pretrained(base, first, first.name)
        for folder in others:
            self.model.load_adapter(folder, folder.name, low_cpu_mem_usage=True)
        self.model.eval()

    def cast(self, dtype: str) -> None:
        """The adapters follow, which spares PEFT its conversions. RoPE's buffers stay float32."""
        for weight in self.model.parameters():
            weight.data = weight.data.to(getattr(torch, dtype))

    @torch.inference_mode()
    def classify(self, bodies: list[dict], batch_size: int) -> list[list[float]]:
        """The probabilities for each of these bodies of /classify."""
        probs = []
        for start in range(0, len(bodies), batch_size):
            batch = bodies[start : start + batch_size]
            inputs = self.tokenizer([body["input"] for body in batch], return_tensors="pt")
            logits = self.model(**inputs, adapter_names=[body["model"] for body in batch]).logits
            probs += logits.float().softmax(-1).tolist()
        return probs


class PeftLosses:
    """Each adapter is merged into the base, and batches hold examples of similar lengths."""

    def __init__(self, model: str, rows: list[dict]) -> None:
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        tokenizer = AutoTokenizer.from_pretrained(model)
        self.base = AutoModelForCausalLM.from_pretrained(model, use_cache=False).eval()
        self.saved = {name: each.clone() for name, each in self.base.state_dict().items()}
        chats = [row["messages"] for row in rows]
        wholes = tokenizer.apply_chat_template(chats)["input_ids"]
        asked = [chat[:-1] for chat in chats]
        prompts = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        pairs = zip(wholes, map(len, prompts), strict=True)
        self.examples = sorted(pairs, key=lambda pair: len(pair[0]))

    def tune(self) -> tuple[str, int]:
        """Cast the base to the faster dtype, and return that and the best batch size."""
        seconds, middle, half = {}, len(self.examples) // 2, max(BATCH_SIZES) // 2
        sample = self.examples[max(middle - half, 0) : middle + half]
        for dtype in DTYPES:
            self._cast(dtype)
            self._mean(sample[:1], 1)
            for size in BATCH_SIZES:
                start = time.perf_counter()
                self._mean(sample, size)
                seconds[dtype, size] = time.perf_counter() - start
        best = min(seconds, key=seconds.get)
        self._cast(best[0])
        return best

    def loss(self, folder: str, batch_size: int) -> float:
        self.base.load_state_dict(self.saved)
        self.base = PeftModel.from_pretrained(self.base, folder).merge_and_unload()
        vars(self.base).pop("peft_config", None)
        return self._mean(self.examples, batch_size)

    def _cast(self, dtype: str) -> None:
        for weight in self.base.parameters():
            weight.data = weight.data.to(getattr(torch, dtype))

    @torch.inference_mode()
    def _mean(self, examples: list[tuple[list[int], int]], batch_size: int) -> float:
        """Padding follows the tokens, so it needs no mask."""
        total = count = 0
        for start in range(0, len(examples), batch_size):
            batch = examples[start : start + batch_size]
            inputs = torch.zeros(len(batch), len(batch[-1][0]), dtype=torch.long)
            labels = torch.full_like(inputs, -100)
            for row, (tokens, first) in enumerate(batch):
                inputs[row, : len(tokens)] = torch.tensor(tokens)
                labels[row, first : len(tokens)] = inputs[row, first : len(tokens)]
            num_scored = int((labels >= 0).sum())
            total += self.base(inputs, labels=labels).loss.item() * num_scored
            count += num_scored
        return total / count
