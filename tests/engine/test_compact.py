"""A request's salt, prompt and logprobs take little of the engine thread's time and memory."""

import json
import threading

import pytest

from multigraft import LLM
from multigraft.api import logprobs
from multigraft.engine.output_processor import OutputProcessor
from multigraft.text.detokenizer import Detokenizer
from multigraft.utils.deferred import run
from tests.engine.rig import greedy


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, device="cpu", num_threads=1, max_num_batched_tokens=32) as llm:
        yield llm


def watch(monkeypatch, owner, name, note):
    notes, original = [], getattr(owner, name)

    def watched(*arguments):
        notes.append(note(*arguments))
        return original(*arguments)

    monkeypatch.setattr(owner, name, watched)
    return notes


def test_scores_are_packed_step_by_step_and_unpacked_by_their_reader(llm, monkeypatch):
    chunks = watch(monkeypatch, OutputProcessor, "on_prompt_scores", lambda _, new: len(new))
    threads = watch(monkeypatch, logprobs, "Logprob", lambda *_: threading.current_thread())
    prompt = [*range(300, 400)]
    [output] = llm.generate([prompt], greedy(2, logprobs=40, prompt_logprobs=40), use_tqdm=False)
    assert sum(chunks) == 99 and max(chunks) <= 32 and not threads
    assert [next(iter(each)) for each in output.prompt_logprobs[1:]] == prompt[1:]
    assert {*threads} == {threading.current_thread()}
    ids = [output.prompt_token_ids, output.outputs[0].token_ids]
    assert json.loads(json.dumps(ids)) == ids and ids[0] == prompt


def test_the_prompts_of_a_call_share_one_short_digest_of_their_salt(llm):
    salts = ["s" * (1 << 20)] * 2 + ["s" * (1 << 20) + "\ud800"]
    wanted = [({"prompt": "a", "cache_salt": salt}, greedy(), None) for salt in salts]
    handle, found = llm.engine.generate(llm.engine.new_requests(wanted), streaming=False), []
    handle.on_processed = lambda each: found.append(each.request.cache_salt)
    run(handle.process())
    assert found[0] is found[1] and found[0] != found[2] and max(map(len, found)) <= 64


def test_no_sample_reads_the_whole_prompt_for_its_text(llm, monkeypatch):
    lengths = watch(monkeypatch, Detokenizer, "__init__", lambda _, __, before: len(before))
    prompt = [300] * 5 + [llm.engine.tokenizer.eos_token_id] * 50
    llm.generate([prompt], greedy(1, n=4), use_tqdm=False)
    assert lengths == [3] * 4
