import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from multigraft import LLM, evaluate
from multigraft.engine.output_processor import OutputProcessor
from multigraft.errors import AdapterError, InvalidRequestError
from tests.oracle import Oracle

PAIRS = [
    {"prompt": "The capital of Fra", "completion": "nce is Paris."},  # A token spans the two.
    {"prompt": "Count. " * 12, "completion": "one two three " * 14},
    {"prompt": "Say hi", "completion": "Hi"},
]


def chat(*texts):
    roles = ("user", "assistant") * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def as_chat(tokenizer, messages):
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
    return prompt["input_ids"], tokenizer.apply_chat_template(messages)["input_ids"]


def as_text(tokenizer, prompt, completion):
    return tokenizer.encode(prompt), tokenizer.encode(prompt + completion + tokenizer.eos_token)


def check(result, oracle, adapter, tokenized):
    losses = []
    for prompt, whole in tokenized:
        first = max(n for n in range(len(prompt) + 1) if prompt[:n] == whole[:n])
        rows = torch.from_numpy(oracle.logits(whole[:-1], adapter)).log_softmax(-1)
        losses.append(-rows[range(first - 1, len(rows)), whole[first:]].numpy())
    assert result.metrics["loss"].weights.tolist() == [*map(len, losses)]
    assert result.metrics["loss"].values == pytest.approx([*map(np.mean, losses)], abs=1e-3)
    assert result.figures == {"loss": pytest.approx(np.concatenate(losses).mean(), abs=1e-3)}


@pytest.fixture(scope="module")
def oracle(tiny_model):
    return Oracle(tiny_model)


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture(scope="module")
def adapter(tiny_model, make_adapter):
    return make_adapter(tiny_model)


def test_chats_have_the_loss_of_peft(tiny, oracle, tokenizer, adapter):
    turns = chat("a", "b", "And then?", "Nothing.")
    done = evaluate([*PAIRS, {"messages": turns}], adapter, llm=tiny, use_tqdm=False)
    chats = [*(chat(*pair.values()) for pair in PAIRS), turns]
    assert [each.adapter for each in done.results] == [None, str(adapter)]
    for result in done.results:
        check(result, oracle, result.adapter, [as_chat(tokenizer, each) for each in chats])
    assert "--raw" in done.notes[0]
    capitals = [{"Prompt": "Say hi", "Completion": "Hi"}]
    assert evaluate(capitals, llm=tiny, use_tqdm=False).notes == done.notes


def test_raw_texts_are_joined_as_trl_joins_them(tiny, oracle, tokenizer):
    alpaca = {"instruction": "Add {these}.", "input": "1 2", "output": "3"}
    prompt = (
        "Below is an instruction that describes a task, paired with an input that provides further "
        "context. Write a response that appropriately completes the request.\n\n"
        "### Instruction:\nAdd {these}.\n\n### Input:\n1 2\n\n### Response:\n"
    )
    for rows, texts in ((PAIRS, [each.values() for each in PAIRS]), ([alpaca], [(prompt, "3")])):
        done = evaluate(rows, llm=tiny, raw=True, use_tqdm=False)
        check(done.results[0], oracle, None, [as_text(tokenizer, *each) for each in texts])
        assert not done.notes


def test_only_answers_pass_the_head_and_prefixes_are_cached_in_few_blocks(
    tiny_model, make_adapter, monkeypatch
):
    num_scores, num_cached = [], []
    for name, note in (
        ("on_prompt_scores", lambda scores: num_scores.append(len(scores))),
        ("on_start", lambda _, count: num_cached.append(count)),
    ):

        def noting(self, *given, note=note, real=getattr(OutputProcessor, name)):  # noqa: B008
            note(*given)
            real(self, *given)

        monkeypatch.setattr(OutputProcessor, name, noting)
    rows = [{"prompt": f"{n} is " + "long " * 30, "completion": "So it is."} for n in range(8)]
    folders = [make_adapter(tiny_model, seed=seed) for seed in range(3)]
    with LLM(tiny_model, num_threads=1, max_num_batched_tokens=32, max_model_len=256) as llm:
        blocks, run = set(), llm.engine.backend.run

        def watched(batch):
            blocks.update(block for each in batch for block in each.blocks[0])
            return run(batch)

        monkeypatch.setattr(llm.engine.backend, "run", watched)
        done = evaluate(rows, folders, llm=llm, system="Be brief. " * 16, use_tqdm=False)
        assert (llm.list_adapters(), llm.stats().adapter_bytes_used) == ([], 0)
    assert sum(num_scores) == sum(each.metrics["loss"].weights.sum() for each in done.results)
    assert sorted(num_cached) == [0] * 4 + [48] * 28
    assert len(blocks) <= 16  # Keeping them all would take more than a hundred.


def test_an_adapters_own_template_applies(tiny, oracle, tiny_model, adapter, tmp_path):
    own = AutoTokenizer.from_pretrained(tiny_model)
    own.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    folder = shutil.copytree(adapter, tmp_path / "own")
    (folder / "chat_template.jinja").write_text(own.chat_template)
    turns = chat("Say hi", "Hi there")
    done = evaluate([{"messages": turns}], [adapter, folder], llm=tiny, use_tqdm=False)
    check(done.results[2], oracle, folder, [as_chat(own, turns)])
    assert [each.tokenization for each in done.results] == [0, 0, 1]
    assert f"{folder} cannot be compared with that of the base" in done.notes[0]


def test_a_prompt_that_the_template_rewrites_is_not_scored(tiny, tokenizer, adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "own")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages[1:] %}<|im_start|>"
        "{% if loop.last and m.role == 'user' %}{{ messages[0].content }}\n{% endif %}"
        "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>{% endif %}"
    )
    done = evaluate(PAIRS, folder, llm=tiny, system="Be brief.", use_tqdm=False)
    wanted = [len(tokenizer.encode(each["completion"] + "<|im_end|>")) for each in PAIRS]
    assert done.results[1].metrics["loss"].weights.tolist() == wanted


def test_the_base_is_the_one_that_most_checkpoints_record(tiny_model, adapter, tmp_path):
    folders = [shutil.copytree(adapter, tmp_path / name) for name in "abcd"]
    other = shutil.copytree(tiny_model, tmp_path / "other")
    tensors = load_file(tiny_model / "model.safetensors")
    save_file({name: -each for name, each in tensors.items()}, other / "model.safetensors")
    config = json.loads((adapter / "adapter_config.json").read_text())
    for folder, base in zip(folders, (str(other), None), strict=False):
        changed = config | {"base_model_name_or_path": base}
        (folder / "adapter_config.json").write_text(json.dumps(changed))
    done = evaluate(PAIRS, folders, num_threads=1, use_tqdm=False)
    assert done.model == str(tiny_model)
    assert [bool(each.figures) for each in done.results] == [True, False, True, True, True]
    assert "was made for 'other'" in done.results[1].error
    with pytest.raises(AdapterError, match="--model"):
        evaluate(PAIRS, folders[:3])


def test_checkpoints_come_in_order_and_a_broken_one_fails_alone(tiny, adapter, tmp_path):
    names = [f"a/checkpoint-{n}" for n in (5, 20, 100, 300)] + ["b/global_step_7/actor", "best"]
    root = shutil.copytree(adapter, tmp_path / "step-9")
    folders = [shutil.copytree(adapter, root / name) for name in names]
    (root / "best/trainer_state.json").write_text(json.dumps({"global_step": 42}))
    (folders[0] / "trainer_state.json").write_text("{")
    (folders[1] / "adapter_model.safetensors").write_bytes(b"cut")
    tensors = load_file(adapter / "adapter_model.safetensors")
    overflowing = {name: each * 1e30 for name, each in tensors.items()}
    save_file(overflowing, folders[2] / "adapter_model.safetensors")

    class Bar:
        n = 0

        def __init__(self, total, desc):
            bars.append(self)
            self.total = total
            shutil.rmtree(folders[3])  # It has passed the checks by now.

        def update(self, count=1):
            self.n += count

        def close(self):
            pass

    bars = []
    results = evaluate(PAIRS, adapter_dir=root, llm=tiny, use_tqdm=Bar).results[1:]
    assert [each.adapter for each in results] == [*names, "step-9"]
    assert [each.step for each in results] == [5, 20, 100, 300, 7, 42, 9]
    assert len({each.run for each in results[:4]}) == 1 and results[4].run != results[0].run
    assert "safetensors" in results[1].error and "NaN" in results[2].error
    assert "checkpoint-300" in results[3].error
    assert [each.figures for each in results[1:4]] == [{}] * 3
    assert len({each.figures["loss"] for each in [results[0], *results[4:]]}) == 1
    assert bars[0].n == bars[0].total


def test_a_long_example_is_named_before_any_work(tiny, adapter, tmp_path):
    rows = [PAIRS[2], {"prompt": "a", "completion": " a" * 254}]
    fits = evaluate(rows, llm=tiny, raw=True, use_tqdm=False)
    assert fits.results[0].metrics["loss"].weights[1] == 255
    rows[1]["completion"] += " a"
    (data := tmp_path / "data.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    num_steps = tiny.stats().num_steps
    with pytest.raises(InvalidRequestError, match=r"line 3 of .*257 tokens.*holds 256"):
        evaluate(data, adapter, llm=tiny, raw=True)
    assert tiny.stats().num_steps == num_steps


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"adapter_dir": "no/such"}, "no/such is not a folder"),
        ({"adapter_dir": "docs"}, "holds no adapter"),
        ({"adapters": [3]}, "an adapter is 3"),
        ({"dtype": "float32"}, "dtype cannot go with llm"),
        ({"include_base": False}, "nothing to evaluate"),
        ({"generate": True, "max_tokens": 0}, "max_tokens"),
    ],
)
def test_bad_arguments_are_refused(tiny, given, message):
    with pytest.raises(InvalidRequestError, match=message):
        evaluate(PAIRS, llm=tiny, **given)
