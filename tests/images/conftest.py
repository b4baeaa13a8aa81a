from functools import cache

import pytest

from tests.images.making import CONNECTOR, DECODER, TOWER, ImageOracle, make_model


@pytest.fixture(scope="session")
def image_model(tmp_path_factory):
    """Gives the folder of a family's tiny model, which no test may change."""
    return cache(lambda family: make_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def image_oracle(image_model):
    """Gives a family's `ImageOracle`."""
    return cache(lambda family: ImageOracle(image_model(family)))


@pytest.fixture(scope="session")
def image_adapter(image_oracle, tmp_path_factory):
    """Gives the folder of a PEFT adapter on these parts of a family's tiny model."""

    @cache
    def make(family, parts=(TOWER, CONNECTOR, DECODER), seed=0):
        folder = tmp_path_factory.mktemp("adapter")
        return image_oracle(family).save_random_adapter(folder, parts, seed=seed)

    return make
