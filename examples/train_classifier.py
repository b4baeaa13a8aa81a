"""Train the example classifier with PEFT and print its accuracy on the held-out tickets.

    python examples/train_classifier.py

Needs torch and peft, and takes a few minutes on one CPU core.
"""

import json
import random
import time
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from ticket_data import HELD_OUT, QUEUES, TRAINING
from train_adapters import ATTENTION, BASE_MODEL, SEED, save
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    get_linear_schedule_with_warmup,
)

FOLDER = Path(__file__).parent / "classifiers" / "tickets"
RANK = 4
NUM_EPOCHS = 5
BATCH_SIZE = 10
LEARNING_RATE = 1e-3


def load_base() -> PreTrainedModel:
    return AutoModelForSequenceClassification.from_pretrained(
        BASE_MODEL, dtype=torch.float32, num_labels=len(QUEUES)
    )


def train(tokenizer: PreTrainedTokenizerBase) -> PeftModel:
    torch.manual_seed(SEED)
    shuffler = random.Random(SEED)
    tickets = [each for _ in range(NUM_EPOCHS) for each in shuffler.sample(TRAINING, len(TRAINING))]
    num_steps = len(tickets) // BATCH_SIZE
    base = load_base()
    # The final hidden states are large, so a random head would start out sure of wrong answers.
    torch.nn.init.zeros_(base.score.weight)
    config = LoraConfig(
        task_type="SEQ_CLS", r=RANK, lora_alpha=2 * RANK, target_modules=list(ATTENTION)
    )
    model = get_peft_model(base, config).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=LEARNING_RATE, weight_decay=0.0)
    schedule = get_linear_schedule_with_warmup(optimizer, num_steps // 10, num_steps)
    for step in range(1, num_steps + 1):
        texts, queues = zip(*tickets[(step - 1) * BATCH_SIZE : step * BATCH_SIZE], strict=True)
        inputs = tokenizer(list(texts), padding=True, return_tensors="pt")
        loss = model(**inputs, labels=torch.tensor([QUEUES.index(each) for each in queues])).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"step {step}/{num_steps}, loss {loss.item():.3f}", flush=True)
    return model


@torch.no_grad()
def print_accuracy(tokenizer: PreTrainedTokenizerBase) -> None:
    """Classify from the saved files, so that the check covers their rounding to bf16."""
    model = PeftModel.from_pretrained(load_base(), FOLDER)
    num_right = 0
    for text, queue in HELD_OUT:
        answer = QUEUES[model(**tokenizer(text, return_tensors="pt")).logits.argmax()]
        num_right += answer == queue
        if answer != queue:
            print(f"  {answer}, not {queue}: {text}")
    print(f"{num_right} of {len(HELD_OUT)} held-out tickets are routed as labelled")


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL)
    start = time.perf_counter()
    save(train(tokenizer), FOLDER)
    # PEFT saves the head but not the names of its labels.
    labels = {"id2label": dict(enumerate(QUEUES))}
    (FOLDER / "config.json").write_text(json.dumps(labels, indent=2) + "\n")
    print(f"trained in {time.perf_counter() - start:.0f} s")
    print_accuracy(tokenizer)


if __name__ == "__main__":
    main()
