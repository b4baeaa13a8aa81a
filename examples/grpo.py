"""Teach a model to avoid the letter e: TRL's GRPOTrainer trains a LoRA, and multigraft samples.

    python examples/grpo.py [--steps 18]

Needs trl and peft. The new weights reach the engine with no file and no restart.
"""

import argparse
from collections.abc import Callable
from functools import partial
from statistics import mean, stdev
from tempfile import TemporaryDirectory
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoConfig
from trl import GRPOConfig, GRPOTrainer

from multigraft import LLM, SamplingParams

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Once upon a time",
    "The old sailor said",
    "In the morning we",
    "My favourite food is",
    "He looked up and",
    "A good teacher will",
    "After the storm, the",
    "They wanted to",
]
HELD_OUT = ["She opened the door and", "The best way to learn", "Last summer, the", "We went to"]
NUM_TOKENS = 10
NUM_TRAINED_LAYERS = 6  # the last ones, which keeps the backward pass short


def rollout(llm: LLM, prompts: list[str], trainer: GRPOTrainer) -> dict[str, list[Any]]:
    """Sample from the current weights. TRL has already repeated each prompt for its group."""
    llm.load_adapter("policy", trainer.model)
    params = SamplingParams(
        temperature=trainer.args.temperature,
        max_tokens=trainer.args.max_completion_length,
        logprobs=0,
    )
    outputs = llm.generate(prompts, params, lora_request="policy", use_tqdm=False)
    samples = [output.outputs[0] for output in outputs]
    return {
        "prompt_ids": [output.prompt_token_ids for output in outputs],
        "completion_ids": [sample.token_ids for sample in samples],
        "logprobs": [
            [at[token].logprob for token, at in zip(each.token_ids, each.logprobs, strict=True)]
            for each in samples
        ],
    }


def reward(completions: list[str], **_: Any) -> list[float]:
    """Different words without an e, for each token. Repeating one word earns nothing."""
    words = [{w for w in text.lower().split() if any(map(str.isalpha, w))} for text in completions]
    return [sum("e" not in word for word in each) / NUM_TOKENS for each in words]


def make_trainer(
    model: str, rollout_func: Callable[..., Any] | None, output_dir: str, **options: Any
) -> GRPOTrainer:
    """`options` override those of the `GRPOConfig`."""
    layers = range(AutoConfig.from_pretrained(model).num_hidden_layers)
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=8,
        lora_alpha=16,
        target_modules=["q_proj", "v_proj", "up_proj", "down_proj"],
        layers_to_transform=[*layers[-NUM_TRAINED_LAYERS:]],
    )
    defaults = {
        "num_generations": 4,
        "per_device_train_batch_size": 4 * len(PROMPTS),
        "max_completion_length": NUM_TOKENS,
        "learning_rate": 5e-3,
        "lr_scheduler_type": "constant",
        "bf16": False,
        "activation_checkpointing": False,
        "logging_steps": 6,
        "save_strategy": "no",
    }
    return GRPOTrainer(
        model,
        reward_funcs=reward,
        args=GRPOConfig(output_dir, **defaults | options),
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        peft_config=lora,
        rollout_func=rollout_func,
    )


def evaluate(llm: LLM, trainer: GRPOTrainer, label: str) -> None:
    tokens = rollout(llm, HELD_OUT * 16, trainer)["completion_ids"]
    texts = llm.get_tokenizer().batch_decode(tokens, skip_special_tokens=True)
    scores, example = reward(texts), HELD_OUT[0] + texts[0]
    error = stdev(scores) / len(scores) ** 0.5
    print(f"{label}: held-out reward {mean(scores):.2f} +- {error:.2f}, as in {example!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=BASE_MODEL)
    parser.add_argument("--steps", type=int, default=18)
    arguments = parser.parse_args()

    with LLM(arguments.model, seed=0) as llm, TemporaryDirectory() as folder:
        sampler = partial(rollout, llm)
        trainer = make_trainer(arguments.model, sampler, folder, max_steps=arguments.steps)
        evaluate(llm, trainer, "before")
        trainer.train()
        evaluate(llm, trainer, "after")


if __name__ == "__main__":
    main()
