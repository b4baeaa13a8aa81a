"""Classify with PEFT's own mixed batches, in which each row has its own adapter and head."""

import os
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification, AutoTokenizer

DTYPES = "float32", "bfloat16"


class PeftClassifiers:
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
