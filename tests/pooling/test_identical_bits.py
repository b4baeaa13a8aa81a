"""Neighbours, chunks, the cache, preemption and threads change no bit of a pooled output."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from multigraft import LLM
from multigraft.api.pooling_params import PoolingParams
from multigraft.errors import GenerationError
from multigraft.model.cache import cache_layout
from tests.engine.rig import NO_DRAFTS, greedy
from tests.model.small import small_model
from tests.pooling import making
from tests.pooling.running import prompt, run

LENGTH, INVOCATION = 60, [5, 6]
PLAIN = "qwen3-float32", "qwen3-bfloat16"
WRITING = greedy(12, logprobs=3)


def bits(output):
    assert not output.error
    if output.pooled:
        return output.pooled.data.shape, output.pooled.data.tobytes()
    return output.outputs[0].token_ids, output.outputs[0].logprobs


class Rig:
    """The base pools by the mean, and the adapters by the last token or not at all."""

    def __init__(self, family, dtype, folder):
        self.base, self.dtype = small_model(family, folder / "base"), dtype
        options = {"target_modules": ["gate_proj", "down_proj", "q_proj", "v_proj"]}
        self.classifier = making.classifier(self.base, folder / "classifier", **options).path
        activated = making.activated(self.base, folder / "activated", INVOCATION, **options).path
        invoked = prompt(9, 37) + INVOCATION + prompt(10, LENGTH - 39)
        self.probes = [
            (prompt(0, LENGTH), PoolingParams(), None),
            (prompt(1, LENGTH), PoolingParams(task="token_embed"), None),
            (prompt(2, LENGTH), PoolingParams(use_activation=False), self.classifier),
            (prompt(3, LENGTH), PoolingParams(task="token_classify"), self.classifier),
            (invoked, PoolingParams(), activated),
            (prompt(4, 19) + invoked[19:], greedy(4, logprobs=3), activated),
            (prompt(5, 20), WRITING, None),
        ]

    def open(self, **options):
        usual = {"dtype": self.dtype, "num_threads": 1, "kv_cache_memory_bytes": 2**24}
        usual |= {"pooler_config": {"pooling_type": "MEAN"}, "max_model_len": 112}
        return LLM(self.base, **usual | NO_DRAFTS | options)


@pytest.fixture(scope="module", params=[*PLAIN, "qwen3_5-bfloat16", "gemma3-float32"])
def rig(request, tmp_path_factory):
    return Rig(*request.param.split("-"), tmp_path_factory.mktemp("bits"))


@pytest.fixture(scope="module")
def alone(rig):
    with rig.open() as llm:
        outputs = []
        for probe in rig.probes:
            outputs += run(llm, [probe])
            assert llm.stats().kv_blocks_used == 0
    assert not any(output.num_cached_tokens for output in outputs)
    return list(map(bits, outputs))


@pytest.mark.parametrize(("num_threads", "max_rows"), [(1, 7), (1, 16), (1, 50), (2, 1024)])
def test_in_chunks_among_requests_that_write(rig, alone, num_threads, max_rows):
    others = [(prompt(100 + seed, 1 + seed), WRITING, None) for seed in range(4)]
    with rig.open(num_threads=num_threads, max_num_batched_tokens=max_rows) as llm:
        outputs = run(llm, others + rig.probes)[len(others) :]
    assert list(map(bits, outputs)) == alone


def test_from_the_prefix_cache(rig, alone):
    with rig.open() as llm:
        run(llm, rig.probes)
        outputs = run(llm, rig.probes)
    assert list(map(bits, outputs)) == alone
    # Hidden states are not cached, so only the last token's pooling can skip a prefix.
    assert [output.num_cached_tokens for output in outputs[:6]] == [0, 0, 48, 0, 0, 48]


@pytest.mark.parametrize("rig", PLAIN, indirect=True)
@pytest.mark.parametrize("caches", [False, True])
def test_preempted_within_the_prompt(rig, alone, caches):
    """The cache fits an older request and the probe at first. The younger one then gives way."""
    with rig.open() as llm:
        layout, value_bytes = (
            cache_layout(llm.engine.model.program),
            llm.engine.backend.bytes_per_value,
        )
    options = {"max_num_batched_tokens": 8, "enable_prefix_caching": caches}
    with rig.open(
        kv_cache_memory_bytes=112 * sum(layout.kv_values) * value_bytes, **options
    ) as llm:
        for seed, (probe, wanted) in enumerate(zip(rig.probes[:6], alone, strict=False)):
            run(llm, [(prompt(0, 1), *probe[1:])])  # so that the probe waits for no adapter
            before = llm.stats().num_preemptions
            _, output = run(llm, [(prompt(100 + seed, 46), WRITING, None), probe])
            assert llm.stats().num_preemptions > before
            assert bits(output) == wanted


def test_a_prompt_may_fill_the_context(rig, alone):
    with rig.open(max_model_len=LENGTH) as llm:
        assert list(map(bits, run(llm, rig.probes[:5]))) == alone[:5]


@pytest.mark.parametrize("part", ["lora_B", "score"])
def test_weights_that_overflow_fail_alone(rig, alone, part, tmp_path):
    """They are finite, since a file with a NaN is refused as it is read."""
    broken = shutil.copytree(rig.classifier, tmp_path / "broken")
    tensors = load_file(path := broken / "adapter_model.safetensors")
    save_file({k: v.sign() * 1.5e38 if part in k else v for k, v in tensors.items()}, path)
    with rig.open() as llm:
        failed, *outputs = run(llm, [(prompt(2, LENGTH), PoolingParams(), broken), *rig.probes])
        assert llm.stats().kv_blocks_used == 0
    assert isinstance(failed.error, GenerationError) and "NaN" in str(failed.error)
    assert failed.pooled is None
    assert list(map(bits, outputs)) == alone
