"""An ingress relays images to a replica, and keeps those of stored responses."""

from tests.cluster.namespace import namespace
from tests.cluster.rig import KEY, MULTIGRAFT, Cluster, started
from tests.images.http.sending import data_url, input_part, png, text_part, user
from tests.images.making import make_model


def test_a_photo_reaches_a_replica_and_its_next_turn(tmp_path):
    model = make_model("smolvlm", tmp_path / "model")
    (tmp_path / "a.png").write_bytes(png())
    flags = "--replicas", 1, "--num-threads", 1, "--allowed-local-media-path", tmp_path
    command = *MULTIGRAFT, "serve", model, "--api-key", KEY, *flags
    with namespace() as space, started(space, *command) as running:
        cluster = Cluster(space, *running)

        def two_turns(url):
            fields = {"temperature": 0, "max_output_tokens": 4, "top_logprobs": 1}
            create = cluster.openai.responses.create
            first = create(input=user(*[input_part(url)] * 2, text_part()), **fields)
            second = create(input="hello", previous_response_id=first.id, **fields)
            assert second.usage.input_tokens > first.usage.input_tokens
            return [each.output[0].content for each in (first, second)]

        from_file = two_turns((tmp_path / "a.png").as_uri())
        assert two_turns(data_url(png().ljust(10_000_000))) == from_file
        assert two_turns(data_url(png(1))) != from_file
