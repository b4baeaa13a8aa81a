from multigraft.server.flags import read_settings


def test_a_name_that_is_given_twice_is_served_once():
    settings = read_settings(served_model_name=["base", "other", "base"])
    assert settings.names == ["base", "other"]
