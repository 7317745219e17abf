import pytest

from gridsec.grid.loading import load_grid


@pytest.fixture(scope="session")
def ieee39():
    return load_grid("ieee39")


@pytest.fixture(scope="session")
def ieee118():
    return load_grid("ieee118")
