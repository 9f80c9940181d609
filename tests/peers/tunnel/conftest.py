import pytest
from support.fake_tunnel_host import FakeHost


@pytest.fixture
def host():
    return FakeHost()
