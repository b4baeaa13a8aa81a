"""Adapters that classify, embed or wait for an invocation, made by PEFT, which is their oracle."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import peft
import torch
import transformers

CLASSES = {
    "SEQ_CLS": transformers.AutoModelForSequenceClassification,
    "TOKEN_CLS": transformers.AutoModelForTokenClassification,
    "FEATURE_EXTRACTION": transformers.AutoModel,
    "CAUSAL_LM": transformers.AutoModelForCausalLM,
}


class Made(NamedTuple):
    path: Path
    model: peft.PeftModel

    def __call__(self, tokens):
        """PEFT's logits, before any activation. An embedder gives each token's hidden state."""
        with torch.no_grad():
            output = self.model(input_ids=torch.tensor([list(tokens)]), use_cache=False)
        return (output.logits if "logits" in output else output.last_hidden_state)[0].numpy()

    def embedding(self, tokens):
        """The last token's hidden state, normalized."""
        last = self(tokens)[-1]
        return last / np.linalg.norm(last)


def classifier(base, path, labels=3, *, problem_type=None, task="SEQ_CLS", **options):
    """`labels` is a count or the names. Names or a problem type are saved in a config.json."""
    is_named = not isinstance(labels, int)
    settings = {"id2label": dict(enumerate(labels))} if is_named else {"num_labels": labels}
    made = adapt(load(base, task, problem_type=problem_type, **settings), path, task, **options)
    if is_named or problem_type:
        made.model.config.save_pretrained(path)
    return made


def token_classifier(base, path, labels=3, **options):
    options = {"modules_to_save": ["score", "classifier"]} | options  # or all-linear takes the head
    return classifier(base, path, labels, task="TOKEN_CLS", **options)


def embedder(base, path, **options):
    return adapt(load(base, "FEATURE_EXTRACTION"), path, "FEATURE_EXTRACTION", **options)


def activated(base, path, invocation, **options):
    options["alora_invocation_tokens"] = list(invocation)
    return adapt(load(base, "CAUSAL_LM"), path, "CAUSAL_LM", **options)


def load(base, task, **settings):
    torch.manual_seed(0)
    return CLASSES[task].from_pretrained(base, dtype=torch.float32, **settings)


def adapt(model, path, task, seed=0, **options):
    """Move all that PEFT would train, and save. Other keywords go into the `LoraConfig`."""
    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options
    model = peft.get_peft_model(model, peft.LoraConfig(task_type=task, **options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(path)
    return Made(Path(path), model.eval())
