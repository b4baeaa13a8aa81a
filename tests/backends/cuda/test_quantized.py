"""A quantized checkpoint, which the CUDA back end dequantizes as it loads."""

import pickle

import numpy as np

from multigraft import LLM
from multigraft.backends.cuda.tp.shard import Shard
from multigraft.model.program import weights
from tests.backends.cuda.targets import HAS_GPU
from tests.model.quantized.checks import save_adapter
from tests.model.quantized.written import gptq, load
from tests.oracle import Oracle, largest_error, scored_greedy

OPTIONS = {"device": "cuda", "dtype": "float32", "max_num_batched_tokens": 16, "max_num_seqs": 1}
OPTIONS |= {"gpu_memory_utilization": 0.02} if HAS_GPU else {"kv_cache_memory_bytes": 2**20}


def test_gptq_equals_peft_on_the_dequantized_weights(tmp_path):
    pair = gptq(tmp_path, desc_act=True, changes={"num_hidden_layers": 1})
    adapter = save_adapter(pair.dequantized, tmp_path / "adapter")
    with LLM(pair.quantized, max_model_len=16, **OPTIONS) as llm:
        [output] = scored_greedy(llm, [[3, 9, 27, 81]], [adapter], max_tokens=1, num_logprobs=3)
    assert largest_error(output, Oracle(pair.dequantized).logprobs(output)) < 1e-3


def test_a_rank_reads_its_share_through_the_reader_that_it_is_sent(tmp_path):
    models = [load(folder) for folder in gptq(tmp_path, desc_act=True)]
    found, wanted = (Shard(m.program, pickle.loads(pickle.dumps(m.read)), 1, 2) for m in models)
    assert weights(found.program) != weights(models[0].program)
    for weight in weights(found.program):
        np.testing.assert_array_equal(found.read(weight), wanted.read(weight))
