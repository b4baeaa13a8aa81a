"""Models with recurrent state or mixed windows, through the whole engine."""

import multiprocessing
import random
from dataclasses import replace

import pytest

from multigraft import LLM, SamplingParams
from multigraft.backends.cache_size import CacheSize, CacheSizer
from multigraft.errors import InvalidRequestError
from multigraft.model.cache import cache_layout
from tests.engine.rig import PATIENCE_SECONDS, greedy
from tests.model.small import WINDOW, random_module, save_tokenizer, small_model

SEEDED = SamplingParams(temperature=0.9, seed=7, max_tokens=40, logprobs=3, ignore_eos=True)
# Like Qwen's, it ends a prompt with tokens that it leaves out of earlier turns.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<t>\n{% endif %}"
)


def prompt(seed, length):
    return random.Random(seed).choices(range(256), k=length)


PROBE = prompt(0, 75)


def open_llm(folder, **options):
    return LLM(folder, **{"num_threads": 1, "kv_cache_memory_bytes": 2**24} | options)


def run(llm, *prompts, params=SEEDED):
    return llm.generate([{"prompt_token_ids": each} for each in prompts], params, use_tqdm=False)


def bits(output):
    return output.outputs[0].token_ids, output.outputs[0].logprobs


def sizer_of(folder, max_rows=256):
    with open_llm(folder) as llm:
        return CacheSizer(cache_layout(llm.engine.model.program), 2, 16, max_rows)


def watch(llm, on_step):
    """Call `on_step` with each batch, once the back end has run it."""
    real = llm.engine.backend.run

    def step(batch):
        outputs = real(batch)
        on_step(batch)
        return outputs

    llm.engine.backend.run = step


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return small_model("qwen3_5", tmp_path_factory.mktemp("qwen3_5"))


@pytest.fixture(scope="module", params=["qwen3_5", "granite4", "lfm3", "gemma4"])
def folder(request, tmp_path_factory):
    return small_model(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def alone(folder):
    with open_llm(folder, enable_prefix_caching=False) as llm:
        return bits(*run(llm, PROBE))


@pytest.mark.parametrize("max_rows", [7, 256])
def test_the_same_bits_in_chunks_and_among_others(folder, alone, max_rows):
    others = [prompt(seed, 5 * seed) for seed in range(1, 12)]
    with open_llm(folder, max_num_batched_tokens=max_rows) as llm:
        assert bits(run(llm, *others[:5], PROBE, *others[5:])[5]) == alone
        assert llm.stats().kv_blocks_used == 0


def test_the_same_bits_from_the_prefix_cache(folder, alone):
    with open_llm(folder) as llm:
        first, second = run(llm, PROBE, PROBE)
        assert (second.num_cached_tokens, bits(first), bits(second)) == (64, alone, alone)
        # This one starts from what the decoding steps of the first left.
        [third] = run(llm, PROBE + alone[0][:38], params=replace(SEEDED, max_tokens=2))
        assert (third.num_cached_tokens, bits(third)) == (112, (alone[0][38:], alone[1][38:]))


def test_prompt_logprobs_and_samples_do_not_depend_on_the_cache(folder):
    params = replace(SEEDED, n=3, prompt_logprobs=1, max_tokens=4)
    with open_llm(folder, max_num_batched_tokens=32) as llm:
        [cold], [warm] = (run(llm, PROBE, params=params) for _ in range(2))
    assert (cold.prompt_logprobs, cold.outputs) == (warm.prompt_logprobs, warm.outputs)


@pytest.mark.parametrize("is_cached", [False, True])
def test_the_same_bits_when_preempted(folder, alone, is_cached, monkeypatch):
    def divide(sizer, *_):
        """Ten blocks hold both prompts, and not both answers."""
        return CacheSize((10,) * len(sizer.layout.windows), 8 * bool(sizer.layout.state_values))

    monkeypatch.setattr(CacheSizer, "divide", divide)
    with open_llm(folder, enable_prefix_caching=is_cached) as llm:
        _, output = run(llm, prompt(1, 60), PROBE)
        assert llm.stats().num_preemptions > 0
    assert bits(output) == alone


def test_the_same_bits_after_steps_that_fail_once_they_have_written(folder, alone):
    failures = []

    def fail(batch):
        if len(batch) > 1:
            failures.append(len(batch))
            raise MemoryError

    with open_llm(folder, max_num_batched_tokens=48) as llm:
        watch(llm, fail)
        outputs = run(llm, prompt(1, 9), PROBE, PROBE)
    assert len(failures) > 40
    assert [bits(output) for output in outputs[1:]] == [alone, alone]


@pytest.mark.parametrize("template", [None, TEMPLATE], ids=["kept", "rewritten"])
def test_the_next_turn_of_a_long_chat_recomputes_few_old_tokens(qwen, template):
    messages = [{"role": "user", "content": "".join(random.Random(0).choices("xyz", k=4000))}]
    params = greedy(50, allowed_token_ids=list(b"xyz"))
    with open_llm(qwen) as llm:
        [first] = llm.chat(messages, params, chat_template=template, use_tqdm=False)
        messages += [
            {"role": "assistant", "content": first.outputs[0].text},
            {"role": "user", "content": "And then?"},
        ]
        [second] = llm.chat(messages, params, chat_template=template, use_tqdm=False)
    old = [*first.prompt_token_ids, *first.outputs[0].token_ids]
    pairs = zip(old, second.prompt_token_ids, strict=False)
    common = next((index for index, (a, b) in enumerate(pairs) if a != b), len(old))
    assert common > 4000 and 0 <= common - second.num_cached_tokens < 24


def test_a_mixed_model_frees_what_its_windowed_layers_cannot_see(tmp_path):
    folder = small_model("gemma3", tmp_path)
    sizer, long = sizer_of(folder, 32), prompt(0, 1000)
    with open_llm(folder) as llm:
        wanted = bits(*run(llm, long))
    options = {"max_model_len": 1040, "max_num_batched_tokens": 32}
    with open_llm(folder, kv_cache_memory_bytes=sizer.least_bytes(1040), **options) as llm:
        assert llm.engine.cache_size.num_blocks == (65, (WINDOW + 32) // 16 + 2)
        assert bits(*run(llm, long)) == wanted


@pytest.mark.parametrize(("max_num_seqs", "level"), [(256, "INFO"), (99, "WARNING")])
def test_the_batch_size_follows_from_the_budget(qwen, caplog, max_num_seqs, level):
    caplog.set_level("INFO", "multigraft")
    least, sizes = sizer_of(qwen).least_bytes(512), []
    options = {"max_model_len": 512, "max_num_seqs": max_num_seqs}
    with open_llm(qwen, kv_cache_memory_bytes=3 * least, **options) as llm:
        num_slots = llm.engine.cache_size.num_slots
        watch(llm, lambda batch: sizes.append(len(batch)))
        run(llm, *(prompt(seed, 5) for seed in range(20)), params=greedy(3))
    assert 1 < max(sizes) == num_slots * 2 // 5 < 20
    cut = f"max_num_seqs is cut from {max_num_seqs} to {max(sizes)}"
    assert [each.levelname for each in caplog.records if cut in each.message] == [level]


def test_the_longest_request_finishes_in_the_least_cache_and_a_byte_less_is_refused(qwen):
    least = sizer_of(qwen).least_bytes(512)
    with open_llm(qwen, kv_cache_memory_bytes=least, max_model_len=512) as llm:
        outputs = run(llm, prompt(0, 400), prompt(1, 400), params=greedy(112))
    assert [len(output.outputs[0].token_ids) for output in outputs] == [112, 112]
    with pytest.raises(InvalidRequestError, match="is 512, and the cache holds 496 tokens"):
        open_llm(qwen, kv_cache_memory_bytes=least - 1, max_model_len=512)


def test_a_model_without_attention_has_only_slots(tmp_path):
    random_module("qwen3_5", layer_types=["linear_attention"] * 3).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    with open_llm(tmp_path) as llm:
        assert llm.engine.cache_size.num_blocks == ()
        [first], [second] = (run(llm, PROBE) for _ in range(2))
    assert (second.num_cached_tokens, bits(second)) == (64, bits(first))


def test_a_forked_child_reads_none_of_its_parents_snapshots(qwen):
    context = multiprocessing.get_context("fork")
    with open_llm(qwen) as llm:
        wanted = bits(*run(llm, PROBE))

        def check():
            [output] = run(llm, PROBE)
            assert (output.num_cached_tokens, bits(output)) == (0, wanted)

        child = context.Process(target=check, daemon=True)
        child.start()
        child.join(PATIENCE_SECONDS)
    assert child.exitcode == 0
