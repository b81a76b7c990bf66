"""The GPU's transport, as far as it runs on host memory."""

from concurrent.futures import ThreadPoolExecutor

import torch

from decoder_service.models.shard import Shard
from decoder_service.worker.distributed.groups import StagedGroup
from decoder_service.worker.distributed.rendezvous import Rendezvous
from decoder_service.worker.distributed.transport import Transport
from tests.support.late_device import LateDevice


def test_ranks_that_share_a_gpu_pass_tensors_through_host_buffers(tmp_path, monkeypatch):
    staged, staging = [], StagedGroup._staging
    monkeypatch.setattr(StagedGroup, "_staging", lambda *a: staged.append(1) or staging(*a))
    whole = torch.arange(15.0).view(3, 5)

    def run(shard):
        transport = Transport(shard, Rendezvous(f"{tmp_path}/r"), 60, LateDevice(), shared_gpu=True)
        transport._warm_up(torch.device("cpu"))  # NCCL's first exchange must not hang either
        matrix, split = torch.zeros(3, 5), shard.columns(5)
        if shard.first:
            matrix[:, split.own] = whole[:, split.own]
            transport.gather(matrix, split)
            transport.send_forward({"hidden": matrix})
        else:
            transport.receive({"hidden": matrix})
        return transport, matrix

    with ThreadPoolExecutor(4) as pool:
        ends = list(pool.map(run, [Shard(s, 2, t, 2) for s in range(2) for t in range(2)]))
    assert all(torch.equal(matrix, whole) for _, matrix in ends)
    assert staged
