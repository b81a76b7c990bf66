import pytest

from tests.support.updates import fresh_steps


@pytest.fixture(scope="session")
def expected():
    return fresh_steps()
