"""Draft models, through the whole engine.

A model that drafts for itself computes the same bits, so any draft that is not the answer's own
continuation shows a fault in the draft's cache, state, adapters or sampling.
"""

import json
import multiprocessing
import random
import shutil
import weakref
from dataclasses import replace

import pytest

from multigraft import LLM, SamplingParams
from multigraft.api.engine_config import EngineConfig
from multigraft.api.structured_outputs import StructuredOutputsParams
from multigraft.backends.cache_size import CacheSizer
from multigraft.backends.cpu import machine
from multigraft.backends.pair import weight_bytes
from multigraft.core.speculation.draft_model import CATCH_UP_ROWS
from multigraft.errors import InvalidRequestError, ModelError
from multigraft.model.cache import cache_layout
from tests.engine.drafting import agreement, drafts_fixture  # noqa: F401
from tests.engine.rig import PATIENCE_SECONDS, greedy, until
from tests.lora.speaker import CHAT, make_speaker
from tests.model.gguf.convert import convert
from tests.model.small import random_module, small_model

SEEDED = SamplingParams(temperature=0.9, top_k=9, seed=7, max_tokens=40, ignore_eos=True)
PENALIZED = greedy(40, repetition_penalty=1.4, frequency_penalty=0.5, logit_bias={9: 2.0})
MATCHED = greedy(
    20, structured_outputs=StructuredOutputsParams(regex="[a-f]{30}"), ignore_eos=False
)
OFF = {"method": "none"}


def prompt(seed, length):
    return {"prompt_token_ids": random.Random(seed).choices(range(256), k=length)}


def open_llm(folder, speculative_config, **options):
    options = {"num_threads": 1, "kv_cache_memory_bytes": 2**24} | options
    return LLM(folder, speculative_config=speculative_config, **options)


def answers(llm, prompts, params=SEEDED, adapters=None):
    outputs = llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
    return [each.token_ids for output in outputs for each in output.outputs]


def watch(llm):
    """The batches of the draft model's back end, as they come."""
    backend, batches = llm.engine.draft.backend, []
    real = backend.run
    backend.run = lambda batch: batches.append(batch) or real(batch)
    return batches


def own_records(caplog):
    """The garbage of an earlier test may log when it is collected."""
    return [record for record in caplog.records if record.name.startswith("multigraft")]


def rows(batches):
    return [sum(len(each.tokens) for each in batch) for batch in batches]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return small_model("llama3", tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def smaller(tmp_path_factory):
    """With a padded vocabulary and a short context."""
    module = random_module("gpt2", vocab_size=640, n_positions=64)
    return small_model("gpt2", tmp_path_factory.mktemp("smaller"), module)


@pytest.mark.parametrize("family", ["mistral", "gemma4", "qwen3_5"])
def test_a_model_drafts_its_own_answers(family, tmp_path, drafts):
    folder = small_model(family, tmp_path)
    prompts = [prompt(0, 5), prompt(1, 16), prompt(2, 300), prompt(3, 47), prompt(4, 9)]
    last = MATCHED if family == "mistral" else greedy(20, bad_words=["a"], min_tokens=9)
    params = [greedy(60), replace(SEEDED, n=2), SEEDED, PENALIZED, last]
    with open_llm(folder, OFF) as llm:
        wanted = answers(llm, prompts, params)
    own = {"model": shutil.copytree(folder, tmp_path / "copy")}
    with open_llm(folder, own) as llm:
        batches = watch(llm)
        for _ in range(2):  # The second time starts from the prefix cache.
            assert answers(llm, prompts, params) == wanted
        assert llm.stats().num_accepted_tokens > 100
    assert agreement(drafts) == 1
    assert len({sequence for sequence, *_ in drafts}) == 12
    assert max(rows(batches)) <= CATCH_UP_ROWS + 6
    assert max(map(len, batches)) == 6


def test_nothing_is_computed_twice_or_shared_between_salts(base, drafts):
    with open_llm(base, {"model": base}) as llm:
        batches = watch(llm)
        answers(llm, prompt(0, 100))
        assert 130 < sum(rows(batches)) < 140
        batches.clear()
        answers(llm, prompt(0, 100))
        assert 4 <= rows(batches)[0] < 10
        batches.clear()
        answers(llm, prompt(0, 100) | {"cache_salt": "other"})
        assert 130 < sum(rows(batches)) < 140


def test_the_base_in_int4_carries_adapters_and_frees_them(base, make_adapter, drafts):
    adapters = [make_adapter(base, seed=seed, size=2) for seed in range(2)]
    with open_llm(base, OFF) as llm:
        wanted = answers(llm, [prompt(0, 20)] * 2, greedy(40), adapters)
        alone = llm.stats().adapter_bytes_used
    with open_llm(base, {"quantization": "int4", "num_speculative_tokens": 1}) as llm:
        backend, live = llm.engine.draft.backend, weakref.WeakSet()
        prepare, run = backend.prepare_adapter, backend.run

        def prepare_followed(modules):
            native = prepare(modules)
            live.add(weights := lambda: native)
            return weights

        backend.prepare_adapter = prepare_followed
        backend.run = lambda batch: run(
            [each._replace(adapters=[(w(), s) for w, s in each.adapters]) for each in batch]
        )
        for adapter in adapters:
            llm.load_adapter(str(adapter), adapter)
        until(lambda: llm.stats().num_adapter_loads == 2)  # so that the requests start together
        assert answers(llm, [prompt(0, 20)] * 2, greedy(40), adapters) == wanted
        assert (llm.stats().adapter_bytes_used, len(live)) == (2 * alone, 2)
        firsts = [(sequence, position, draft[:1]) for sequence, position, draft in drafts]
        assert 0.25 < agreement(firsts) < 1  # Without the adapter it is about 0.
        for adapter in adapters:
            llm.unload_adapter(str(adapter))
        drafts.clear()
        del firsts
        until(lambda: not live)


def test_a_smaller_model_drafts_within_its_context(base, smaller, drafts, caplog):
    prompts = [prompt(0, 50), prompt(1, 70)]
    with open_llm(base, OFF) as llm:
        wanted = answers(llm, prompts)
    with open_llm(base, {"model": smaller}) as llm:
        assert answers(llm, prompts) == wanted
    assert 60 <= max(position + len(draft) - 1 for _, position, draft in drafts) <= 64
    # It learns that this model is nearly always wrong.
    assert [len(draft) for *_, draft in drafts[-3:]] == [1] * 3
    assert not own_records(caplog)


def test_a_smaller_model_copes_with_an_adapters_tokens(tiny_model, tmp_path, drafts, caplog):
    speaker = make_speaker(tiny_model, tmp_path / "speaker")
    added = len(speaker.tokenizer) - 2
    params = greedy(12, repetition_penalty=1.1, logit_bias={added: 3.0}, min_tokens=6)
    module = random_module("mistral", vocab_size=added - 1)
    module.save_pretrained(tmp_path / "draft")  # with no tokenizer
    with open_llm(tiny_model, {"model": tmp_path / "draft"}) as llm:
        [output] = llm.chat(CHAT, params, lora_request=speaker.path, use_tqdm=False)
    assert max(output.prompt_token_ids) >= added - 1
    assert drafts
    assert "draft step" not in caplog.text


def test_a_gguf_file_of_the_base_drafts_with_its_adapters(base, make_adapter, tmp_path, drafts):
    with open_llm(base, {"model": convert(base, tmp_path / "draft.gguf")}) as llm:
        answers(llm, prompt(0, 20), SEEDED, make_adapter(base, size=2))
    assert agreement(drafts) == 1


@pytest.mark.parametrize("fault", ["raises", "not finite"])
def test_a_failing_step_costs_only_drafts(fault, tmp_path, drafts, caplog):
    folder, prompts = small_model("qwen3_5", tmp_path), [prompt(0, 20), prompt(1, 40)]
    with open_llm(folder, {"quantization": "int8"}) as llm:
        wanted = answers(llm, prompts)
        backend, count = llm.engine.draft.backend, iter(())
        real = backend.run

        def run(batch):
            if next(count, None) != 0:
                return real(batch)
            if fault == "raises":
                raise MemoryError
            return [each._replace(finite=False) for each in real(batch)]

        backend.run = run
        for num_sound in range(4):
            count = iter(range(num_sound, -1, -1))
            drafts.clear()
            assert answers(llm, prompts) == wanted
    assert ("A draft step failed" in caplog.text) == (fault == "raises")


def test_a_forked_child_drafts_from_a_cache_of_its_own(base, drafts):
    with open_llm(base, {"model": base}) as llm:
        wanted = answers(llm, prompt(0, 70))

        def check():
            drafts.clear()
            assert answers(llm, prompt(0, 70)) == wanted
            assert agreement(drafts) == 1

        child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
        child.start()
        child.join(PATIENCE_SECONDS)
    assert child.exitcode == 0


def cache_bytes(backend, model):
    sizer = CacheSizer(cache_layout(model.program), 2, 16, backend.max_rows)
    return sizer._bytes([*backend.cache_size.num_blocks, backend.cache_size.num_slots])


def test_the_two_caches_share_one_budget(base, drafts):
    with open_llm(base, {"model": base}, kv_cache_memory_bytes=2**20, max_model_len=99) as llm:
        engine = llm.engine
        sizes = [cache_bytes(each, engine.model) for each in (engine.backend, engine.draft.backend)]
        assert 0.9 * 2**19 < sizes[0] == sizes[1] <= 2**19
        block = sizes[0] // engine.cache_size.num_blocks[0]
    # The base keeps the length that was asked for, and the draft model drafts while it has room.
    options = {"kv_cache_memory_bytes": 6 * block, "max_model_len": 64}
    with open_llm(base, {"model": base}, **options) as llm:
        assert llm.engine.draft.config.max_length == 32
        answers(llm, [prompt(0, 20), prompt(1, 10)])
        assert agreement(drafts) == 1
    with pytest.raises(InvalidRequestError, match="kv_cache_memory_bytes"):
        open_llm(base, {"model": base}, kv_cache_memory_bytes=block - 1)


@pytest.mark.parametrize("family", ["llama3", "gemma4", "qwen3_5"])
def test_a_draft_model_never_shortens_the_context(family, tmp_path, monkeypatch, caplog):
    folder = small_model(family, tmp_path)
    with open_llm(folder, OFF) as llm:
        model, whole = llm.engine.model, llm.engine.max_model_len
    needed = CacheSizer(cache_layout(model.program), 2, 16, 256).least_bytes(whole)
    floor = (300 << 20) + weight_bytes(model, EngineConfig())

    def compare(**options):
        with open_llm(folder, OFF, **options) as llm:
            alone = llm.engine.max_model_len
        with open_llm(folder, {"quantization": "int4"}, **options) as llm:
            assert llm.engine.max_model_len == alone
            return alone < whole, llm.engine.draft is not None

    assert compare(kv_cache_memory_bytes=needed * 3 // 4) == (True, False)
    assert "the base leaves no cache for the draft model" in caplog.text
    assert compare(kv_cache_memory_bytes=needed * 3 // 2)[1]
    # A default cache grows for the draft model.
    monkeypatch.setattr("multigraft.backends.pair.weight_bytes", lambda *_: 0)
    monkeypatch.setattr(machine, "memory_bytes", lambda: floor + 2 * needed)
    assert compare(kv_cache_memory_bytes=None) == (True, True)


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
def test_a_cache_too_small_for_the_batch_gives_fewer_drafts(family, tmp_path, drafts, caplog):
    folder, prompts = small_model(family, tmp_path), [prompt(n, 10 * n + 5) for n in range(8)]
    copy = shutil.copytree(folder, tmp_path / "copy")
    with open_llm(folder, OFF) as llm:
        wanted = answers(llm, prompts)
        least = CacheSizer(cache_layout(llm.engine.model.program), 2, 16, 256).least_bytes(128)
    with open_llm(
        folder, {"model": copy}, kv_cache_memory_bytes=5 * least, max_model_len=128
    ) as llm:
        assert answers(llm, prompts) == wanted
    assert agreement(drafts) == 1
    assert "draft step" not in caplog.text


def test_another_tokenizer_is_refused_before_any_weights_are_read(base, tiny_model, tmp_path):
    other = shutil.copytree(tiny_model, tmp_path / "other", ignore=lambda *_: ["model.safetensors"])
    with pytest.raises(ModelError, match=r"the draft model: .* another tokenizer .* token \d+ is"):
        open_llm(base, {"model": other})
    with pytest.raises(ModelError, match=r"the draft model: .* is not a folder"):
        open_llm(base, {"model": tmp_path / "missing"})


@pytest.mark.parametrize(
    ("asked", "options", "reason"),
    [
        ({"method": "eagle3", "model": "no/such-head"}, {}, "'eagle3' is not supported"),
        ({"model": "head"}, {}, "'medusa' is not supported"),
        ({"quantization": "int4"}, {"quantization": "int4"}, "the base has 4-bit weights"),
    ],
)
def test_lookup_stands_in(base, asked, options, reason, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "head").mkdir()
    (tmp_path / "head/config.json").write_text(json.dumps({"model_type": "medusa"}))
    with open_llm(base, asked, **options) as llm:
        answers(llm, prompt(0, 9), greedy(40, allowed_token_ids=[7]))
        assert llm.stats().num_accepted_tokens
    [record] = own_records(caplog)
    assert reason in record.getMessage()
