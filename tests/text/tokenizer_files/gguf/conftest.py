from functools import cache

import pytest

from tests.model.gguf.convert_tokenizer import convert_tokenizer
from tests.text.tokenizer_files.gguf.originals import write_pair


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    return cache(lambda kind: write_pair(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def smollm_gguf(smollm_folder, tmp_path_factory):
    return convert_tokenizer(smollm_folder, tmp_path_factory.mktemp("smollm") / "vocabulary.gguf")
