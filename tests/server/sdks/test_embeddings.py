"""LangChain's embeddings, which by default are sent as tiktoken's ids."""

import openai
import pytest
import tiktoken
from langchain_openai import OpenAIEmbeddings

TEXTS = ["Once upon a time", "The end"]


def embeddings(api, **options):
    return OpenAIEmbeddings(model="a", base_url=f"{api.url}/v1", api_key="none", **options)


def test_texts_get_their_vectors(api):
    data = api.http.post("/v1/embeddings", json={"model": "a", "input": TEXTS}).json()["data"]
    wanted = [each["embedding"] for each in data]
    client = embeddings(api, check_embedding_ctx_length=False)
    assert client.embed_documents(TEXTS) == wanted
    assert client.embed_query(TEXTS[1]) == wanted[1]


@pytest.mark.parametrize("options", [{}, {"dimensions": 8}])
def test_tiktokens_ids_are_refused_with_the_remedy(api, monkeypatch, options):
    """The real table would be downloaded. This one's ids are all within the model's vocabulary."""
    ranks = {bytes([byte]): byte for byte in range(256)}
    table = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setitem(tiktoken.registry.ENCODINGS, "cl100k_base", table)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embeddings(api, **options).embed_query(TEXTS[0])
