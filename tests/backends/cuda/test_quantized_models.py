"""Whole models whose weights stay quantized on the device, with adapters on top."""

import json
import pickle
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import save_file

from multigraft import LLM, LoRARequest, SamplingParams
from multigraft.backends.cuda.tp.driver import ParallelBackend
from multigraft.backends.cuda.tp.shard import Shard
from multigraft.model.program import build_program, projections
from tests.backends import programs
from tests.backends.cuda.targets import cuda_target
from tests.backends.cuda.test_engine import OPTIONS, PROMPTS, model  # noqa: F401
from tests.backends.cuda.test_parallel import EAGER, PLACES
from tests.backends.programs import random_adapter, random_weight
from tests.backends.quantized_values import FORMATS, InMemory, random_values
from tests.backends.rig import Rig
from tests.backends.test_conformance_features import dora, ia3

# Every expert is chosen, since rounding flips near ties.
_EXPERTS = replace(programs._EXPERTS, num_experts=2, inner_size=150)
PROGRAM = build_program(
    programs._with_layers((programs._ATTENTION, programs._MLP, _EXPERTS), tied_head=True)
)
_KINDS = {"q": "Q4_K", "k": "Q4_K", "v": "Q6_K", "out": "NVFP4", "gate": "Q5_0", "up": "AWQ"}


def quantized_rig(build, **options):
    """The matrices that tensor parallelism cuts by inputs are cut through groups."""
    values = {}
    for seed, (name, part) in enumerate(projections(PROGRAM).items()):
        if "router" not in name:
            own = FORMATS[_KINDS.get(name.rpartition(".")[2], "Q4_0")]
            values[part.weight] = random_values(own, part.weight.shape, seed, "down" in name)
    tensors = {w: InMemory(None, w.name, w.shape, v.format, v) for w, v in values.items()}
    target = cuda_target("float16")._replace(build=partial(build, quantized=tensors))
    return Rig(target, PROGRAM, {w.name: v.dequantize() for w, v in values.items()}, **options)


def check_adapters(rig):
    adapters = random_adapter(PROGRAM, 3), dora(PROGRAM) | ia3(PROGRAM)
    rig.check(rig.sequence(2), *(rig.sequence(2, each) for each in adapters), tolerance=0.02)


def test_a_model_of_mixed_formats():
    def build(program, _, *others, quantized):
        # The back end would get other values from this reader, if it dequantized.
        return cuda_target("float16").build(program, random_weight, *others, quantized=quantized)

    rig = quantized_rig(build)
    check_adapters(rig)
    sequence = rig.sequence(3, random_adapter(PROGRAM, 2))
    for step in (sequence[:2], sequence[2:]):
        rig.check(step, tolerance=0.02)


def test_two_ranks_cut_the_quantized_form():
    def two_ranks(program, _, config, max_model_len, quantized):
        return ParallelBackend(program, random_weight, config, max_model_len, PLACES, quantized)

    check_adapters(quantized_rig(two_ranks, enforce_eager=EAGER))


def prompt_logprobs(folder, adapter=None, **options):
    with LLM(folder, **OPTIONS | options) as llm:
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        [output] = llm.generate(PROMPTS[:1], params, lora_request=adapter)
    rows = zip(PROMPTS[0][1:], output.prompt_logprobs[1:], strict=True)
    return np.array([row[token].logprob for token, row in rows])


def test_dora_over_nf4_equals_that_over_its_dequantized_weights(model, tmp_path):  # noqa: F811
    rng, module = np.random.default_rng(0), "base_model.model.model.layers.0.mlp.down_proj"
    shapes = {"lora_A.weight": (2, 48), "lora_B.weight": (32, 2), "lora_magnitude_vector": (32,)}
    tensors = {f"{module}.{name}": rng.random(shape, np.float32) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["down_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | {"use_dora": True}))
    run = partial(prompt_logprobs, model[0], LoRARequest("dora", 1, str(tmp_path)))
    # The recipe starts from the weights in `dtype`, so this moves a few of them by a level.
    found, expected = (run(quantization="bitsandbytes", dtype=d) for d in ("float16", "float32"))
    assert np.abs(found - expected).max() < 0.1 * np.abs(run() - expected).max()


def test_int8_and_int4_are_made_at_load(model):  # noqa: F811
    exact, *rounded = (
        prompt_logprobs(model[0], dtype="float16", quantization=each)
        for each in (None, "int8", "int4")
    )
    int8, int4 = (np.abs(each - exact).mean() for each in rounded)
    assert 0 < 4 * int8 < int4 < 40 * int8  # Their steps differ by a factor of 16.
    assert int8 < 0.01 * np.abs(exact).mean()


def test_gptq_equals_peft_on_the_dequantized_weights(tmp_path):
    pytest.importorskip("compressed_tensors")
    from tests.model.quantized.checks import save_adapter
    from tests.model.quantized.written import gptq, load
    from tests.oracle import Oracle, largest_error, scored_greedy

    pair = gptq(tmp_path, desc_act=True, changes={"num_hidden_layers": 1})
    adapter = save_adapter(pair.dequantized, tmp_path / "adapter")
    for dtype, tolerance in ("float32", 1e-3), ("float16", 0.02):
        with LLM(pair.quantized, max_model_len=16, **OPTIONS | {"dtype": dtype}) as llm:
            [output] = scored_greedy(llm, [[3, 9, 27, 81]], [adapter], max_tokens=1, num_logprobs=3)
        assert largest_error(output, Oracle(pair.dequantized).logprobs(output)) < tolerance

    # A rank reads its share through what it is sent.
    whole, floats = map(load, pair)
    read, quantized = pickle.loads(pickle.dumps((whole.read, whole.quantized)))
    found, wanted = Shard(whole.program, read, 1, 2), Shard(floats.program, floats.read, 1, 2)
    tensors = found.cut_quantized(quantized)
    cut = tensors.keys() - quantized.keys()
    assert len(cut) == 7
    for weight in cut:
        np.testing.assert_array_equal(found.read(weight), wanted.read(weight))
        values = tensors[weight].read_quantized(range(weight.shape[0])).dequantize()
        np.testing.assert_array_equal(values[:, : weight.shape[1]], wanted.read(weight))
