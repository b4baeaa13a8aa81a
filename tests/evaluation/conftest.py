import pytest

from multigraft import LLM


@pytest.fixture(scope="module")
def tiny(tiny_model):
    """Steps are short, so that prompts and answers are cut into chunks."""
    options = {"num_threads": 1, "max_model_len": 256, "max_num_batched_tokens": 24}
    with LLM(tiny_model, dtype="float32", **options) as llm:
        yield llm
