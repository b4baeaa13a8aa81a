"""Models that read images on the CUDA back end: each family, two ranks and full-sized shapes."""

from dataclasses import replace

import numpy as np
import pytest
import transformers

from multigraft import LLM, SamplingParams
from multigraft.backends.cuda.steps import attention_tiles
from multigraft.model.program import build_program
from tests.backends import programs
from tests.backends.cuda.targets import DTYPES, cuda_target, needs_gpu, stand_in_for_t4
from tests.backends.cuda.test_parallel import EAGER, two_ranks
from tests.backends.cuda.test_steps import EXACT, TOLERANCE
from tests.backends.programs import random_adapter, with_images
from tests.backends.rig import Rig, TowerRig
from tests.backends.test_conformance_images import BIDIRECTIONAL, HYBRID
from tests.backends.towers import TOWERS, random_crop, siglip

OPTIONS = {"device": "cuda", "dtype": "float32", "kv_cache_memory_bytes": 2**23}
OPTIONS |= {"max_model_len": 256, "max_num_batched_tokens": 96, "max_num_seqs": 2}


@pytest.mark.parametrize("family", ["smolvlm", "gemma3", "gemma4", "qwen3_5"])
def test_family_follows_transformers_and_peft(family, tmp_path):
    for name in ("peft", "PIL"):  # `make check-gpu` installs nothing.
        pytest.importorskip(name)
    from tests.images import making

    if (kind := making.KINDS[family].config["model_type"]) not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} cannot write {kind}")
    oracle = making.ImageOracle(making.make_model(family, tmp_path / "model"))
    adapter = oracle.save_random_adapter(tmp_path / "adapter")
    text, images = making.prompt(family), [making.picture(size=(24, 16))]
    prompt = {"prompt": text, "multi_modal_data": {"image": images}}
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=5, ignore_eos=True)
    with LLM(oracle.folder, **OPTIONS) as llm:
        [output] = llm.generate([prompt], params, lora_request=adapter)
    expected = oracle.logprobs(output, text, images, adapter)[-3:]
    for found, wanted in zip(output.outputs[0].logprobs, expected, strict=True):
        values = [entry.logprob for entry in found.values()]
        assert values == pytest.approx(wanted[[*found]], abs=1e-3)


def test_two_ranks_read_an_image_that_the_driver_encodes():
    program = with_images(BIDIRECTIONAL, lambda op: op.window > 0, has_mrope=True)
    rig = Rig(EXACT._replace(build=two_ranks), program, enforce_eager=EAGER)
    tower = TowerRig(EXACT._replace(build=lambda *_: rig.backend), TOWERS["siglip"])
    crop, adapter = random_crop(tower.tower, 6), random_adapter(tower.tower.ops, {"0.v": 2})
    tower.check(crop, [(adapter, 1.0)], tolerance=TOLERANCE)
    sequence = replace(rig.illustrated([2, (2, 3), 2]), images=((2, tower.encode(crop)),))
    rig.check(sequence[:9], tolerance=TOLERANCE)
    rig.check(sequence[9:], tolerance=TOLERANCE)


def test_image_in_a_prompt_that_a_recurrence_takes_in_chunks(monkeypatch):
    monkeypatch.setattr("multigraft.backends.cuda.steps.state_tables._MOST_UNCHUNKED_ROWS", 64)
    rig = Rig(EXACT, HYBRID)
    sequence = rig.illustrated([5, (7, 9), 3])
    rig.check(sequence[:70], tolerance=2e-4)
    rig.check(sequence[70:], tolerance=2e-4)


def test_bidirectional_context_is_split(monkeypatch):
    monkeypatch.setattr(attention_tiles, "_LEAST_SPLIT", 2)
    monkeypatch.setattr("multigraft.backends.cuda.geometry._PROGRAMS_A_CORE", 50)
    rig = Rig(EXACT, BIDIRECTIONAL)
    rig.check(rig.illustrated([30, (8, 9), 1, (2, 3)]), tolerance=TOLERANCE)


def test_sdpa_takes_the_first_rows_of_an_image_again_for_their_logits(monkeypatch):
    stand_in_for_t4(monkeypatch)
    monkeypatch.setattr("multigraft.backends.cuda.backend._LEAST_LOGITS", 25)
    rig = Rig(EXACT, BIDIRECTIONAL, max_num_seqs=2)
    for cache in rig.backend._forward._cache.values():
        cache.fill_(np.nan)
    rig.check(rig.illustrated([18, (6, 8), 2]), tolerance=TOLERANCE)


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_images_that_fill_the_kernels_tiles(dtype):
    tolerance = {"float32": 2e-4, "float16": 0.02, "bfloat16": 0.1}[dtype]
    tower = TowerRig(cuda_target(dtype), siglip(num_heads=16, head_size=72))
    adapter = random_adapter(tower.tower.ops, 16)
    tower.check(random_crop(tower.tower, 256), [(adapter, 1.0)], [100], tolerance=tolerance)
    wide = replace(programs._ATTENTION, num_heads=8, num_kv_heads=4, head_size=256, scale=0.06)
    spec = programs._with_layers((replace(wide, window=100),), (wide,), hidden_size=1024)
    rig = Rig(cuda_target(dtype), with_images(build_program(spec), lambda op: True))
    rig.check(rig.illustrated([70, (16, 16), 5, (4, 4), 1]), tolerance=tolerance)
