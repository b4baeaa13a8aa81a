"""No body that schemathesis derives from the server's own schema gets a 500."""

from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode

# Random values seldom make a request that passes every check, so each field is also tried alone.
VALID = {"prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}], "tokens": [1]}
VALID |= {"max_tokens": 2}
OTHERS = {
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/v1/embeddings": {"input": "Hi"},
    "/pooling": {"input": "Hi"},
    "/score": {"queries": "Hi", "documents": "Ho"},
    "/v1/rerank": {"query": "Hi", "documents": ["Ho"]},
}


@pytest.fixture(scope="module")
def schema(api):
    return schemathesis.openapi.from_dict(api.http.get("/openapi.json").json())


@pytest.mark.parametrize("mode", GenerationMode)
@pytest.mark.parametrize(
    "path",
    [
        "/v1/completions",
        "/v1/chat/completions",
        "/v1/responses",
        "/v1/messages",
        "/v1/embeddings",
        "/pooling",
        "/score",
        "/v1/rerank",
        "/tokenize",
        "/detokenize",
    ],
)
def test_no_body_gets_a_500(api, schema, path, mode):
    statuses = Counter()

    @settings(
        max_examples=15,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(schema[path]["POST"].as_strategy(generation_mode=mode))
    def check(case):
        responses = [case.call(base_url=api.url)]
        for name, value in case.body.items() if isinstance(case.body, dict) else ():
            case.body = OTHERS.get(path, VALID) | {name: value}
            responses.append(case.call(base_url=api.url))
        for response in responses:
            statuses[response.status_code] += 1
            assert response.status_code in (200, 400, 404), response.text
            assert 'data: {"error"' not in response.text
            assert "event: error" not in response.text

    check()
    assert statuses[200 if mode is GenerationMode.POSITIVE else 400]
