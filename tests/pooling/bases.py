"""Small whole checkpoints, and what an engine pools from them."""

import numpy as np
import torch

from multigraft import LLM, PoolingParams
from tests.model import small

TOKENS = [5, 9, 14, 7, 30, 11, 7, 21]


def start(folder, **options):
    options = {"dtype": "float32", "num_threads": 1, "max_model_len": 48} | options
    return LLM(str(folder), kv_cache_memory_bytes=2**20, **options)


def pooled(llm, prompt=None, **params):
    prompt = prompt or {"prompt_token_ids": TOKENS}
    [output] = llm.encode(prompt, pooling_params=PoolingParams(**params), use_tqdm=False)
    return np.asarray(output.outputs.data)


def pool(folder, **options):
    with start(folder, **options) as llm:
        return pooled(llm)


def saved(auto_class, family, folder, **settings):
    """A model of that class on the family's small trunk, saved in `folder`."""
    trunk = small.small_model(family, folder.with_name(f"{folder.name}-trunk"))
    torch.manual_seed(0)
    module = auto_class.from_pretrained(trunk, attn_implementation="eager", **settings)
    for name, parameter in module.named_parameters():
        if name.startswith(("score", "classifier")):
            parameter.data.normal_(std=0.2)
    small.small_model(family, folder, module)
    return module


def run(module, tokens=TOKENS):
    with torch.no_grad():
        output = module(input_ids=torch.tensor([tokens]), use_cache=False)
    return (output.logits if "logits" in output else output.last_hidden_state)[0]


def assert_close(found, wanted):
    np.testing.assert_allclose(found, np.asarray(wanted), atol=1e-3, rtol=0, strict=True)
