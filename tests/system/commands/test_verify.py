import re

import pytest

from tests.support.commands import command
from tests.support.servers import serve

# A rank whose arithmetic depends on its neighbours, in the stage that a file names.
FAULTS = """
import os, pathlib, sys

if "decoder_service.worker" in sys.orig_argv:
    from decoder_service.models.transformer import Transformer
    from shared.ops.sampling.launching import KernelSamplerOps as Kernels

    logits, truncate, draw = Transformer.logits, Kernels.truncate, Kernels.draw
    fault = None

    def faulty_logits(self, rows):
        global fault
        stage, _, when = pathlib.Path(os.environ["FAULT_FILE"]).read_text().partition(",")
        fault = stage if len(rows) > 1 or when == "always" else None
        result = logits(self, rows)
        if fault == "model":
            result[:, 7] += 1e-4
        return result

    def faulty_truncate(self, logits, rows):
        truncate(self, logits, rows)
        if fault == "logit processing":
            logits[range(len(logits)), logits.argmax(1)] += 1e-6

    def faulty_draw(self, logits, rows, tokens, outcomes):
        draw(self, logits, rows, tokens, outcomes)
        tokens ^= int(fault == "sampler")

    Transformer.logits, Kernels.truncate, Kernels.draw = faulty_logits, faulty_truncate, faulty_draw
"""


@pytest.fixture(scope="module")
def verify_with(tiny, planted, tmp_path_factory):
    switch = tmp_path_factory.mktemp("fault") / "stage"
    switch.touch()
    with serve(tiny, env=planted(FAULTS) | {"FAULT_FILE": switch}) as faulty:

        def run(fault, *flags):
            switch.write_text(fault)
            return command("verify", "--server", faulty.grpc_address, "--steps=8", *flags)

        yield run


def test_a_sound_server_passes(server):
    run = command("verify", "--server", server.grpc_address)
    assert run.status == 0 and run.out.count("the same for 32 steps") == 5


@pytest.mark.parametrize("stage", ["model", "logit processing", "sampler"])
def test_a_planted_fault_is_blamed_on_its_stage(verify_with, stage):
    run = verify_with(stage, "--crowd=5")
    assert set(re.findall(r"cause: (.*)", run.out)) == {stage}
    assert "not the same alone and in a crowd" in run.error


def test_two_servers_are_compared(verify_with, server):
    assert verify_with("", "--against", server.grpc_address).status == 0
    run = verify_with("sampler,always", "--against", server.grpc_address)
    assert run.status == 1 and run.out.count("at step 1; cause: sampler") == 5
