"""Compares an `LLM` with transformers and PEFT in float32, for any family and kind of adapter."""

import warnings
from contextlib import contextmanager

import numpy as np
import peft
import torch
from transformers import AutoConfig

from multigraft import SamplingParams
from tests.model.small import auto_class


class Oracle:
    def __init__(self, model):
        loader = auto_class(AutoConfig.from_pretrained(model))
        self.module = loader.from_pretrained(model, dtype=torch.float32).eval()

    def logits(self, tokens, adapter=None):
        """A row for each token: the logits of the next one."""
        with self._with(adapter) as module, torch.no_grad():
            return module(torch.tensor([tokens])).logits[0].double().numpy()

    def logprobs(self, output):
        """A row for each token of a `RequestOutput` but the first, under its adapter."""
        logits = self.logits(all_tokens(output)[:-1], output.lora_request)
        return torch.from_numpy(logits).log_softmax(-1).numpy()

    def save_random_adapter(self, folder, *, std=0.02, **options):
        """PEFT starts B at zero, so an ignored adapter would pass. Here it is random too."""
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            live = peft.get_peft_model(self.module, peft.LoraConfig(**options))
            for name, parameter in live.named_parameters():
                if "lora_B" in name:
                    torch.nn.init.normal_(parameter, std=std)
            live.save_pretrained(folder)
        self.module = live.unload()
        return folder

    @contextmanager
    def _with(self, adapter):
        if adapter is None:
            yield self.module
            return
        with warnings.catch_warnings(action="ignore"):
            live = peft.PeftModel.from_pretrained(self.module, adapter)
        try:
            yield live
        finally:
            self.module = live.unload()


def scored_greedy(llm, prompts, adapters, *, max_tokens, num_logprobs=20, detokenize=False):
    """Each prompt with each adapter, in one batch, with logprobs at every position."""
    params = SamplingParams(
        temperature=0,
        max_tokens=max_tokens,
        logprobs=num_logprobs,
        prompt_logprobs=num_logprobs,
        detokenize=detokenize,
    )
    return llm.generate(
        [prompt for prompt in prompts for _ in adapters],
        params,
        lora_request=[*adapters] * len(prompts),
        use_tqdm=False,
    )


def all_tokens(output):
    return output.prompt_token_ids + output.outputs[0].token_ids


def largest_error(output, wanted):
    """Among all the logprobs that an output reports. `wanted` is from `Oracle.logprobs`."""
    return np.max(
        [
            abs(entry.logprob - row[token])
            for position, row in zip(_positions(output), wanted, strict=True)
            for token, entry in position.items()
        ]
    )


def greedy_tokens(output, wanted):
    """The oracle's choice after each of the output's prefixes. If equal, greedy runs are too."""
    return wanted[len(output.prompt_token_ids) - 1 :].argmax(-1).tolist()


def divergences(output, wanted):
    """KL(oracle, engine) at each position of an output that has `num_logprobs=-1`."""
    found = np.full_like(wanted, np.nan)
    for position, row in zip(_positions(output), found, strict=True):
        row[list(position)] = [entry.logprob for entry in position.values()]
    # A sum in float32 is off by 1e-5, which would hide a divergence of that size.
    found -= np.log(np.exp(found).sum(-1, keepdims=True))
    return (np.exp(wanted) * (wanted - found)).sum(-1)


def _positions(output):
    return output.prompt_logprobs[1:] + output.outputs[0].logprobs
