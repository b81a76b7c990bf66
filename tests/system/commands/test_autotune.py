"""A server whose device captures graphs, well or badly, proves them before it uses them."""

import pytest

from splitserve import Client, join_replies
from tests.support.engines import bits, chat
from tests.support.servers import serve

pytestmark = pytest.mark.ci

GRAPHS = """
import os, sys

if {"decoder_service.worker", "shared.ops.autotune"} & set(sys.orig_argv):
    from decoder_service.models.transformer import Transformer
    from shared.device.cpu import CpuDevice

    fault, forward = os.environ["GRAPH_FAULT"], Transformer.forward

    def planted_forward(self, *arguments, **keywords):
        forward(self, *arguments, **keywords)
        if self._graphs and fault == "bits":
            self.hidden[0, 0] *= 1 + 2**-20
        if self._graphs and fault == "death":
            os._exit(1)

    CpuDevice.captures_graphs, Transformer.forward = True, planted_forward
"""


def ask(server):
    with Client(server.grpc_address) as client:
        request = chat("Tell me a story about the sea.", max_tokens=6, logprobs=1)
        return bits(join_replies(client.generate(request))[0]), client.status().workers[0].autotune


@pytest.mark.parametrize(
    ("fault", "kept", "reasons"),
    [
        ("none", "graphs", []),
        ("bits", "plain", ["gave other bits than the plain form"]),
        ("death", "plain", ["ended its process"]),
    ],
)
def test_only_sound_graphs_are_kept_and_the_answer_is_the_same(
    tiny, server, planted, tmp_path, fault, kept, reasons
):
    env = planted(GRAPHS) | {"GRAPH_FAULT": fault, "SPLITSERVE_CACHE_DIR": tmp_path}
    with serve(tiny, "--num-encoders=0", env=env) as subject:
        answer, [result] = ask(subject)
        log = subject.log()
    assert (answer, ()) == ask(server)
    assert (result.kept, [dropped.reason for dropped in result.dropped]) == (kept, reasons)
    assert ("Dropped graphs for steps" in log) == bool(reasons)
