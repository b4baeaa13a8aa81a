"""Pooling lines in a batch file, among lines that generate."""

from multigraft.jobs.cutoff import cut_at
from multigraft.jobs.lines import Line
from multigraft.jobs.records import Record
from tests.jobs.rig import batch, essence, read, request, write

TEXTS = ["I was charged twice.", "It crashes"]
BODIES = {
    "/v1/embeddings": {"model": "search", "input": TEXTS},
    "/classify": {"model": "router", "input": TEXTS},
    "/pooling": {"model": "tagger", "input": TEXTS},
    "/v1/score": {"model": "search", "text_1": "Refund", "text_2": TEXTS},
    "/v2/rerank": {"model": "ranker", "query": "Refund", "documents": TEXTS},
}


def test_a_mixed_file_has_the_servers_answers_and_resumes(pooling, tiny_model, kinds, tmp_path):
    lines = [{"custom_id": url, "url": url, "body": body} for url, body in BODIES.items()]
    source, target = write(tmp_path / "in", [*lines, request("text", "writer")]), tmp_path / "out"
    flags = "--model", tiny_model, "--dtype", "float32", "--adapter-dir", kinds, "--seed", 0
    assert batch(*flags, "-i", source, "-o", target) == 0
    whole, kept = essence(target), read(target)[:2]
    for line, (url, body) in zip(whole, BODIES.items(), strict=False):
        served = pooling.http.post(url, json=body).json()
        assert line["multigraft"]["models"] == {body["model"]: served["system_fingerprint"]}
        key = "results" if "results" in served else "data"
        assert line["response"]["body"][key] == served[key]
    write(target, kept)
    assert batch(*flags, "-i", source, "-o", target) == 0
    assert (essence(target), read(target)[:2]) == (whole, kept)


def test_a_prompt_that_was_cut_to_the_context_is_redone_in_a_longer_one():
    def cut(num_tokens, **body):
        record = Record("a", "", {}, {}, None, {"usage": {"prompt_tokens": num_tokens}}, 64)
        return cut_at(Line(1, "a", "/classify", body, ""), record)

    assert cut(64, truncate_prompt_tokens=-1) == 64
    assert cut(63, truncate_prompt_tokens=-1) is cut(64) is None
