"""Trains as the example does, and prints how far each step's logprobs are from the policy's."""

import json
import runpy
import sys

import torch
from trl import GRPOTrainer

from multigraft import LLM

example_file, model, folder = sys.argv[1:]
example = runpy.run_path(example_file)
steps, last_weights = [], {}


@torch.no_grad()
def distance(policy, weights, samples):
    rows = zip(samples["prompt_ids"], samples["completion_ids"], samples["logprobs"], strict=True)
    gaps = []
    for prompt, tokens, logprobs in rows:
        output = torch.func.functional_call(policy, weights, torch.tensor([prompt + tokens]))
        wanted = output.logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(tokens)), tokens]
        gaps.append((wanted - torch.tensor(logprobs)).abs().max().item())
    return max(gaps)


def checked(prompts, trainer: GRPOTrainer):
    samples, policy = example["rollout"](llm, prompts, trainer), trainer.model
    steps.append(
        {
            "current": distance(policy, {}, samples),
            "previous": distance(policy, last_weights, samples),
            "different_samples": len({*map(tuple, samples["completion_ids"])}),
        }
    )
    last_weights.update({n: w.clone() for n, w in policy.named_parameters() if w.requires_grad})
    return samples


with LLM(model, dtype="float32", seed=0) as llm:
    options = {"max_steps": 4, "model_init_kwargs": {"dtype": "float32"}}
    example["make_trainer"](model, checked, folder, **options).train()
print(json.dumps(steps))
