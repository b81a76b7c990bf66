import time

import pytest

from splitserve import Client
from tests.support.pictures import picture
from tests.support.servers import serve

DEADLINE_S = 4


@pytest.mark.ci
def test_a_server_left_idle_past_all_its_deadlines_still_answers(tiny):
    deadlines = (f"--{name}-timeout={DEADLINE_S}" for name in ("step", "encoder", "drain"))
    with (
        serve(tiny, "--pp=2", "--no-prefix-cache", *deadlines) as server,
        Client(server.grpc_address) as client,
    ):
        before = client.ask("What is this?", picture(1), temperature=0, max_tokens=8)
        workers = client.status().workers
        time.sleep(2.5 * DEADLINE_S)
        # Another format, so that the encoder has to work again.
        again = client.ask("What is this?", picture(1, format="BMP"), temperature=0, max_tokens=8)
        assert again == before
        assert client.status().workers == workers
