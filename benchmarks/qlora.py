"""Train one adapter over NF4 and one over bf16, and score both over several formats of the base.

The task is the example adapters' questions, answered in JSON. A third of their cities, people,
goods, countries and titles occur only in the held-out questions. The two adapters share their seed,
data and recipe. An interval is 95%, over the questions; it leaves out the luck of training.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from harness.formats import FORMATS, engine_options
from harness.load import MODEL
from harness.make_adapters import FOLDER
from transformers import AutoModelForCausalLM, AutoTokenizer

from multigraft import LLM, SamplingParams

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import train_adapters
import training_data as data

TRAINED_OVER = ("NF4", "bf16")
NUM_TRAINED, NUM_HELD_OUT = 480, 300
RECIPE = train_adapters.Recipe(16, train_adapters.ATTENTION + train_adapters.MLP)
Pairs = list[tuple[list[int], list[int]]]


def split(model: str) -> tuple[Pairs, Pairs]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    subjects = [subject for subject, _ in data.CAPITALS + data.AUTHORS]
    lists = data.CITIES, data.PEOPLE, data.GOODS, subjects
    unseen = [word for words in lists for word in words[::3]]
    seen, held_out = [], {}
    for example in data.make_examples(8 * NUM_TRAINED, train_adapters.SEED):
        text = (
            f"Question: {example.prompt}\nAnswer:\n",
            example.answers["json"] + tokenizer.eos_token,
        )
        pair = tuple(map(tokenizer.encode, text))
        if any(word in "".join(text) for word in unseen):
            held_out[example.prompt] = pair
        else:
            seen.append(pair)
    return seen[:NUM_TRAINED], [*held_out.values()][:NUM_HELD_OUT]


def ensure_adapter(model: str, over: str, pairs: Pairs) -> Path:
    folder = FOLDER / f"trained-{Path(model).name}" / over
    if not (folder / "adapter_config.json").exists():
        base = AutoModelForCausalLM.from_pretrained(engine_options(model, over)["model"])
        train_adapters.train(base, RECIPE, pairs).save_pretrained(folder)
    return folder


def score(llm: LLM, adapter: Path | None, pairs: Pairs) -> np.ndarray:
    """Each answer's loss a token, and whether greedy decoding would write exactly it."""
    params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=1)
    texts = [prompt + answer for prompt, answer in pairs]
    outputs, rows = llm.generate(texts, params, lora_request=adapter, use_tqdm=False), []
    for output, (prompt, answer) in zip(outputs, pairs, strict=True):
        places = zip(output.prompt_logprobs[len(prompt) :], answer, strict=True)
        found = [place[token] for place, token in places]
        loss = -np.mean([each.logprob for each in found])
        rows.append((loss, all(each.rank == 1 for each in found)))
    return np.array(rows)


def summary(scores: np.ndarray) -> dict[str, str]:
    loss, exact = scores.mean(0)
    errors = 1.96 * scores.std(0, ddof=1) / len(scores) ** 0.5
    return {"loss": f"{loss:.4f} ± {errors[0]:.4f}", "exact": f"{exact:.1%} ± {errors[1]:.1%}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a SmolLM2, by hub id or folder")
    parser.add_argument("--formats", nargs="*", choices=FORMATS, default=["Q4_K_M", "Q4_0"])
    args = parser.parse_args()
    trained, held_out = split(args.model)
    adapters = {over: ensure_adapter(args.model, over, trained) for over in TRAINED_OVER}
    scores = {}
    for name in dict.fromkeys([*TRAINED_OVER, *args.formats]):
        with LLM(**engine_options(args.model, name), enable_prefix_caching=False) as llm:
            scores |= {(over, name): score(llm, at, held_out) for over, at in adapters.items()}
    for over, name in sorted(scores, key=lambda key: key[0]):
        row = {"trained_over": over, "served_over": name} | summary(scores[over, name])
        if name != over:  # The same questions are paired, which narrows the interval.
            row["change_from_own_base"] = summary(scores[over, name] - scores[over, over])
        print(json.dumps(row, ensure_ascii=False))


if __name__ == "__main__":
    main()
