import pytest

from tests.lora.remote.s3 import Bucket, s3_server


@pytest.fixture(scope="module")
def s3():
    with s3_server() as parts:
        yield parts


@pytest.fixture
def bucket(s3):
    client, gate = s3
    gate.requests.clear()
    yield Bucket(client, gate)
    gate.mend()
