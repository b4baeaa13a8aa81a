"""Pushes and rollbacks under load. The last test kills the server, and starts another."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from multigraft.entrypoints.rollouts.client import RolloutClient
from multigraft.errors import ServerError
from tests.server.adapters.helpers import WEIGHTS
from tests.server.rig import rigged, until
from tests.server.rollouts.helpers import begun, files_of, form, served


def test_answers_under_load_are_of_the_version_that_they_name(rig, push, version, local):
    answers = dict(local(version(seed)) for seed in range(3))
    for seed in range(3):
        push(version(seed), "busy")
    client, is_over = RolloutClient(rig.server.url, None), False

    def keep_asking(is_pinned):
        seen = set()
        while not is_over:
            pin = random.choice([*answers]) if is_pinned else ""
            digest, answer = served(rig, f"busy@{pin[:12]}" if pin else "busy")
            assert answer == answers[digest] and digest.startswith(pin)
            seen.add(digest)
        return seen

    with ThreadPoolExecutor(3) as pool:
        askers = [pool.submit(keep_asking, is_pinned) for is_pinned in (False, False, True)]
        try:
            # Each push prunes the oldest copy of the digest that it brings, so all three stay.
            for step in range(50):
                pushed = push(version(step % 3), "busy")
                assert served(rig, "busy")[0] == pushed.digest
                assert client.roll_back("busy", None).digest == pushed.previous
                assert served(rig, "busy")[0] == pushed.previous
                client.roll_back("busy", pushed.digest)
        finally:
            is_over = True
    assert [asker.result() for asker in askers] == [answers.keys()] * 3
    assert len(client.versions("busy")) == 3


def test_a_killed_server_keeps_what_was_done_and_no_more(
    rig, root, push, version, local, tiny_model
):
    for name in ("pushed", "rolled"):
        push(version(0), name)
        push(version(1), name)
    RolloutClient(rig.server.url, None).roll_back("rolled", None)
    content = form(files_of(version(2)))
    with begun(rig, "pushed", len(content), content[:-999]):
        until(lambda: [*root.glob(f".versions/.uploads/*/{WEIGHTS}")])
        rig.server.process.kill()
        rig.server.process.wait()
    with pytest.raises(ServerError, match="did not answer"):
        push(version(2), "pushed")
    with rigged(tiny_model, "--adapter-dir", root) as again:
        assert served(again, "pushed") == local(version(1))
        assert served(again, "rolled") == local(version(0))
        assert served(again, f"rolled@{local(version(1))[0]}") == local(version(1))
