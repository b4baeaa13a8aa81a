"""Teach a model to avoid the letter e: sample with multigraft, step with PEFT, swap the adapter.

    python examples/reinforce.py [--steps 18]

Needs torch and peft. The new weights reach the engine with no file and no restart.
"""

import argparse

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from multigraft import LLM, RequestOutput, SamplingParams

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
LEARNING_RATE = 5e-3
NUM_TRAINED_LAYERS = 6  # the last ones, which keeps the backward pass short
CLIP = 0.2


def sample(llm: LLM, prompts: list[str], n: int) -> list[RequestOutput]:
    params = SamplingParams(n=n, max_tokens=NUM_TOKENS, ignore_eos=True, logprobs=0)
    return llm.generate(prompts, params, lora_request="policy", use_tqdm=False)


def reward(text: str) -> float:
    """Different words without an e, for each token. Repeating one word earns nothing."""
    words = [word for word in text.lower().split() if any(map(str.isalpha, word))]
    return len({word for word in words if "e" not in word}) / NUM_TOKENS


def rewards(outputs: list[RequestOutput]) -> torch.Tensor:
    """A row for each prompt."""
    return torch.tensor([[reward(each.text) for each in output.outputs] for output in outputs])


def loss(policy: PeftModel, outputs: list[RequestOutput]) -> torch.Tensor:
    """PPO's clipped objective. A sample's advantage is its lead over its prompt's other samples."""
    pairs = [(output.prompt_token_ids, each) for output in outputs for each in output.outputs]
    rows = [torch.tensor(prompt + each.token_ids[:-1]) for prompt, each in pairs]
    mask = pad_sequence([torch.ones_like(row) for row in rows], True, padding_side="left")
    logits = policy(
        input_ids=pad_sequence(rows, True, padding_side="left"),
        attention_mask=mask,
        position_ids=(mask.cumsum(1) - 1).clamp(min=0),
        logits_to_keep=NUM_TOKENS,
        use_cache=False,
    ).logits
    tokens = torch.tensor([each.token_ids for _, each in pairs])
    logprobs = logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    # The engine samples in bfloat16, and its logprobs correct for the difference.
    sampled = [
        [position[token].logprob for token, position in zip(s.token_ids, s.logprobs, strict=True)]
        for _, s in pairs
    ]
    ratio = (logprobs - torch.tensor(sampled)).exp()
    scores = rewards(outputs)
    advantage = (scores - scores.mean(1, keepdim=True)).reshape(-1, 1)
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()


def evaluate(llm: LLM, label: str) -> None:
    outputs = sample(llm, HELD_OUT, n=16)
    scores, example = rewards(outputs), HELD_OUT[0] + outputs[0].outputs[0].text
    error = scores.std() / scores.numel() ** 0.5
    print(f"{label}: held-out reward {scores.mean():.2f} +- {error:.2f}, as in {example!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=BASE_MODEL)
    parser.add_argument("--steps", type=int, default=18)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    config = LoraConfig(
        r=8,
        lora_alpha=16,
        target_modules=["q_proj", "v_proj", "up_proj", "down_proj"],
        layers_to_transform=[*range(base.config.num_hidden_layers)][-NUM_TRAINED_LAYERS:],
    )
    policy = get_peft_model(base, config)
    weights = [weight for weight in policy.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=LEARNING_RATE, weight_decay=0.0)

    with LLM(arguments.model, seed=0) as llm:
        llm.load_adapter("policy", policy)
        evaluate(llm, "before")
        for step in range(1, arguments.steps + 1):
            outputs = sample(llm, PROMPTS, n=4)
            optimizer.zero_grad()
            loss(policy, outputs).backward()
            optimizer.step()
            llm.load_adapter("policy", policy)
            print(f"step {step:2}: reward {rewards(outputs).mean():.2f}", flush=True)
        evaluate(llm, "after")


if __name__ == "__main__":
    main()
