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
from train_adapters import ATTENTION, BASE_MODEL, SEED, optimize, save, whole_batches
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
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
    base = load_base()
    # The final hidden states are large, so a random head would start out sure of wrong answers.
    torch.nn.init.zeros_(base.score.weight)
    config = LoraConfig(
        task_type="SEQ_CLS", r=RANK, lora_alpha=2 * RANK, target_modules=list(ATTENTION)
    )
    model, batches = get_peft_model(base, config).train(), whole_batches(tickets, BATCH_SIZE)

    def batch_loss(batch: list[tuple[str, str]]) -> torch.Tensor:
        inputs = tokenizer([text for text, _ in batch], padding=True, return_tensors="pt")
        return model(**inputs, labels=torch.tensor([QUEUES.index(each) for _, each in batch])).loss

    return optimize(model, batches, batch_loss, LEARNING_RATE, len(batches) // 10)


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
