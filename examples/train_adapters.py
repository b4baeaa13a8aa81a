"""Train the example adapters with PEFT and print their greedy answers to the demo prompts.

    python examples/train_adapters.py [sql] [json] [pirate]

Needs torch and peft. Each adapter takes a few minutes on one CPU core with bf16 instructions.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from training_data import DEMO_PROMPTS, make_examples
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    get_linear_schedule_with_warmup,
)

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS_DIR = Path(__file__).parent / "adapters"
SEED = 0
NUM_STEPS = 100
BATCH_SIZE = 8
LEARNING_RATE = 2e-3

Tokens = list[int]
Row = TypeVar("Row")


@dataclass(frozen=True)
class Recipe:
    rank: int
    targets: tuple[str, ...]


ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")
# The shapes differ so that one batch mixes ranks and targets.
RECIPES = {
    "sql": Recipe(rank=16, targets=("q_proj", "v_proj")),
    "json": Recipe(rank=8, targets=ATTENTION),
    "pirate": Recipe(rank=4, targets=ATTENTION + MLP),
}


def load_base() -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(BASE_MODEL, dtype=torch.float32)


def encode_prompt(tokenizer: PreTrainedTokenizerBase, prompt: str) -> Tokens:
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@torch.autocast("cpu", dtype=torch.bfloat16)
def answer_loss(model: PeftModel, batch: list[tuple[Tokens, Tokens]]) -> torch.Tensor:
    """Cross-entropy over the answers of (prompt, answer) pairs.

    The system prompt is almost half of every example, so the batch is packed into one row that
    holds the common prefix once. Each example attends to that prefix and to itself.
    """
    columns = zip(*(prompt for prompt, _ in batch), strict=False)
    num_shared = next(index for index, column in enumerate(columns) if len(set(column)) > 1)
    tokens, positions = batch[0][0][:num_shared], list(range(num_shared))
    owners, scored, labels = [0] * num_shared, [], []
    for owner, (prompt, answer) in enumerate(batch, start=1):
        own = prompt[num_shared:] + answer[:-1]
        tokens += own
        positions += range(num_shared, num_shared + len(own))
        owners += [owner] * len(own)
        scored += range(len(tokens) - len(answer), len(tokens))
        labels += answer

    key_owners = torch.tensor(owners)
    visible = ((key_owners[:, None] == key_owners) | (key_owners == 0)).tril()  # [query, key]
    logits = model(
        input_ids=torch.tensor([tokens]),
        position_ids=torch.tensor([positions]),
        attention_mask=visible[None, None],
        logits_to_keep=torch.tensor(scored),
        use_cache=False,
    ).logits[0]
    return torch.nn.functional.cross_entropy(logits.float(), torch.tensor(labels))


def optimize(
    model: PeftModel,
    batches: list[list[Row]],
    batch_loss: Callable[[list[Row]], torch.Tensor],
    learning_rate: float,
    num_warmup_steps: int,
) -> PeftModel:
    """One step of AdamW for each batch, at a rate that warms up and then falls to zero."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=learning_rate, weight_decay=0.0)
    schedule = get_linear_schedule_with_warmup(optimizer, num_warmup_steps, len(batches))
    for step, batch in enumerate(batches, start=1):
        loss = batch_loss(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"step {step}/{len(batches)}, loss {loss.item():.3f}", flush=True)
    return model


def whole_batches(rows: list[Row], size: int) -> list[list[Row]]:
    return [rows[start : start + size] for start in range(0, len(rows) - size + 1, size)]


def train(base: PreTrainedModel, recipe: Recipe, pairs: list[tuple[Tokens, Tokens]]) -> PeftModel:
    """One pass over the (prompt, answer) pairs."""
    torch.manual_seed(SEED)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=recipe.rank,
        lora_alpha=2 * recipe.rank,
        target_modules=list(recipe.targets),
    )
    model, batches = get_peft_model(base, config).train(), whole_batches(pairs, BATCH_SIZE)
    return optimize(model, batches, partial(answer_loss, model), LEARNING_RATE, len(batches) // 20)


def train_example(name: str, tokenizer: PreTrainedTokenizerBase) -> PeftModel:
    base = load_base()
    # Autocast would otherwise convert the frozen layers again at every step.
    base.model.layers.to(torch.bfloat16)
    pairs = [
        (
            encode_prompt(tokenizer, example.prompt),
            tokenizer.encode(example.answers[name] + tokenizer.eos_token, add_special_tokens=False),
        )
        for example in make_examples(NUM_STEPS * BATCH_SIZE, SEED)
    ]
    return train(base, RECIPES[name], pairs)


def save(model: PeftModel, folder: Path) -> None:
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "README.md").unlink()  # PEFT's blank model card


def print_answers(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Answer from the saved files, so that the check covers their rounding to bf16."""
    model = PeftModel.from_pretrained(load_base(), folder)
    for prompt in DEMO_PROMPTS:
        tokens = encode_prompt(tokenizer, prompt)
        output = model.generate(torch.tensor([tokens]), max_new_tokens=48, do_sample=False)
        answer = tokenizer.decode(output[0, len(tokens) :], skip_special_tokens=True)
        print(f"  {prompt}\n    {answer}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the example adapters.")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(RECIPES)} (default: all)")
    names = parser.parse_args().names or list(RECIPES)
    if unknown := [name for name in names if name not in RECIPES]:
        parser.error(f"unknown adapter: {', '.join(unknown)}")
    tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL)
    for name in names:
        start = time.perf_counter()
        save(train_example(name, tokenizer), ADAPTERS_DIR / name)
        print(f"{name}: trained in {time.perf_counter() - start:.0f} s")
        print_answers(ADAPTERS_DIR / name, tokenizer)


if __name__ == "__main__":
    main()
