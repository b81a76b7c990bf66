from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from tempfile import TemporaryDirectory

import pytest
import torch

from decoder_service.worker.distributed.groups import TransportError
from decoder_service.worker.distributed.rendezvous import Rendezvous


def meshes(size, deadline_s=60):
    def join(rank):
        deadline = timedelta(seconds=deadline_s)
        return Rendezvous(f"{folder}/r").mesh("rows/0", rank, size, "rows", deadline)

    with TemporaryDirectory() as folder, ThreadPoolExecutor(size) as pool:
        return list(pool.map(join, range(size)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gathers_keep_their_order_even_when_they_overfill_the_sockets(dtype):
    wholes = [torch.randn(3, rows, 7).to(dtype) for rows in (1, 100_000, 2)]

    def gather_all(rank, mesh):
        found = [torch.zeros_like(whole) for whole in wholes]
        for parts, whole in zip(found, wholes, strict=True):
            mesh.all_gather(list(parts), whole[rank])
        return all(map(torch.equal, found, wholes))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(gather_all, range(3), meshes(3))) == [True] * 3


def test_a_peer_that_is_late_or_gone_ends_the_wait():
    mesh, peer = meshes(2, deadline_s=0.05)
    with pytest.raises(TransportError, match="missed the deadline while it waited for rows"):
        mesh.all_gather(list(torch.zeros(2, 1)), torch.ones(1))
    del peer
    with pytest.raises(TransportError, match="lost its peer while it waited for rows"):
        mesh.all_gather(list(torch.zeros(2, 1)), torch.ones(1))
