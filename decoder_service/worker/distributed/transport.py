"""Moves tensors between ranks. All groups connect at the start."""

from datetime import timedelta

import torch
from torch import Tensor
from torch.nn.functional import pad

from decoder_service.models.shard import Shard, Split
from decoder_service.worker.distributed.groups import (
    Group,
    NcclGroup,
    StagedGroup,
    transport_errors,
)
from decoder_service.worker.distributed.mesh import SocketMesh
from decoder_service.worker.distributed.rendezvous import Rendezvous
from shared.device import Device


class Transport:
    """One rank's groups: along each axis of the grid, the ranks that differ from it only there."""

    def __init__(
        self,
        shard: Shard,
        rendezvous: Rendezvous,
        deadline_s: float,
        gpu: Device | None = None,
        shared_gpu: bool = False,  # some ranks share a GPU, which NCCL refuses
    ) -> None:
        self._shard = shard
        self._columns: Group | SocketMesh | None = None
        self._rows: Group | SocketMesh | None = None
        self._stages: Group | None = None
        # The first stage is rank 0 and the last is rank 1. It is a group of its own, so that ids
        # on their way back never queue behind activations.
        self.tokens: Group | None = None
        if shard.ranks == 1:
            return

        deadline = timedelta(seconds=deadline_s)

        def join(what: str, index: int, rank: int, size: int, across_hosts: bool = False) -> Group:
            name = f"{what}/{index}"
            with transport_errors("the other ranks to start"):
                if gpu is not None and not shared_gpu:
                    return NcclGroup(rendezvous.nccl(name, rank, size, deadline), what, deadline)
                gloo = rendezvous.gloo(name, rank, size, across_hosts)
            return StagedGroup(gloo, what, deadline, gpu) if gpu else Group(gloo, what, deadline)

        def join_in_stage(what: str, index: int, rank: int, size: int) -> Group | SocketMesh:
            if gpu is not None:
                return join(what, index, rank, size)
            with transport_errors("the other ranks to start"):
                return rendezvous.mesh(f"{what}/{index}", rank, size, what, deadline)

        if shard.tensor_ranks > 1:
            first = shard.index - shard.tensor_rank
            self._columns = join_in_stage("columns", first, shard.tensor_rank, shard.tensor_ranks)
        if shard.context_ranks > 1:
            first = shard.index - shard.context_rank * shard.tensor_ranks
            self._rows = join_in_stage(
                "keys and values", first, shard.context_rank, shard.context_ranks
            )
        if shard.stages > 1:
            first = shard.index_in_stage
            self._stages = join("activations", first, shard.stage, shard.stages, across_hosts=True)
            if shard.first or shard.last:
                self.tokens = join("sampled tokens", first, int(shard.last), 2, across_hosts=True)
        if gpu is not None and not shared_gpu:
            gpu.measure(lambda: self._warm_up(gpu.place))  # so that NCCL's buffers are counted

    def send_forward(self, tensors: dict[str, Tensor]) -> None:
        """Hand a named set to the next stage, which knows the names and shapes from the plan."""
        assert self._stages is not None
        for name in sorted(tensors):
            self._stages.send(tensors[name], self._shard.stage + 1)

    def receive(self, tensors: dict[str, Tensor]) -> None:
        """Fill a named set from the stage before."""
        assert self._stages is not None
        for name in sorted(tensors):
            self._stages.receive(tensors[name], self._shard.stage - 1)

    def gather(self, matrix: Tensor, split: Split) -> None:
        """Give this rank's columns of `matrix` to the other tensor ranks, and fill in theirs."""
        if self._columns is None:
            return
        own, widths = matrix[:, split.own], [len(share) for share in split.shares]
        parts = matrix.new_empty(len(widths), len(matrix), max(widths))
        if min(widths) == max(widths):  # as nearly always, in few calls, which a GPU waits for
            self._columns.all_gather(list(parts), own.contiguous())
            matrix.unflatten(1, (len(widths), -1)).copy_(parts.transpose(0, 1))
            return
        # The backends want shares of one size.
        self._columns.all_gather(
            list(parts), pad(own, (0, max(widths) - own.shape[1])).contiguous()
        )
        for share, part in zip(split.shares, parts, strict=True):
            matrix[:, share.start : share.stop] = part[:, : len(share)]

    def gather_rows(self, parts: Tensor, own: Tensor) -> None:
        """Fill `parts` [context ranks, rows, width] with each context rank's `own`."""
        assert self._rows is not None
        self._rows.all_gather(list(parts), own.contiguous())

    def _warm_up(self, place: torch.device) -> None:
        """NCCL creates a communicator at its first use, so use each as a step would."""
        shard = self._shard
        row = torch.zeros(1, shard.tensor_ranks, device=place)
        if not shard.first:
            self.receive({"greeting": row})
        self.gather(row, shard.columns(shard.tensor_ranks))
        if self._rows is not None:
            self.gather_rows(row.repeat(shard.context_ranks, 1, 1), row)
        if not shard.last:
            self.send_forward({"greeting": row})
        if self.tokens is not None and shard.last:
            self.tokens.send(row, 0)
        elif self.tokens is not None:
            self.tokens.receive(row, 1)
