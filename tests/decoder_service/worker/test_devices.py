"""A rank's side of the GPU path, as far as it runs on host memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec import structs

from decoder_service.models.shard import Shard
from decoder_service.plan import Chunk, NewSequence, SamplerSpec
from decoder_service.worker.distributed.groups import StagedGroup
from decoder_service.worker.distributed.transport import Transport
from decoder_service.worker.inputs import InputBatch
from decoder_service.worker.sequence import SequenceState
from tests.support.late_device import LateDevice
from tests.support.ranks import starts

SEQUENCES = {
    slot: SequenceState(
        NewSequence(slot, tuple(range(slot, 40)), 30, SamplerSpec(), spans=((2, 6),)), 64
    )
    for slot in (0, 3)
}


@pytest.fixture
def start(tiny):
    [start] = starts(tiny, max_num_seqs=4)
    return structs.replace(start, spec=structs.replace(start.spec, longest_span=4))


def test_inputs_with_their_own_device_memory_equal_those_on_the_host(start):
    def contents(inputs, chunks):
        count, rows = inputs.place(chunks, SEQUENCES), inputs.rows
        by_row = rows.slots, rows.positions, rows.last_visible, inputs.angles
        tensors = rows.page_table, inputs.tokens(chunks, SEQUENCES), *(t[:count] for t in by_row)
        return [tensor.tolist() for tensor in tensors]

    host, mirrored = InputBatch(start, None), InputBatch(start, LateDevice())
    steps = (
        (Chunk(3, 0, 9, False, new_pages=(5,)), Chunk(0, 0, 16, False, new_pages=(2,))),
        (Chunk(0, 16, 7, False, new_pages=(8,)), Chunk(3, 9, 1, False)),
    )
    expected = [contents(host, chunks) for chunks in steps]
    assert [contents(mirrored, chunks) for chunks in steps] == expected
    assert expected[0][4][:9] == [0, 1, 5, 5, 5, 5, 6, 7, 8]


def test_a_chunk_that_cuts_a_span_is_refused(start):
    with pytest.raises(ValueError, match="cuts the span from 2 to 6"):
        InputBatch(start, None).place((Chunk(0, 0, 4, False, new_pages=(1,)),), SEQUENCES)


def test_ranks_that_share_a_gpu_pass_tensors_through_host_buffers(tmp_path, monkeypatch):
    staged, staging = [], StagedGroup._staging
    monkeypatch.setattr(StagedGroup, "_staging", lambda *a: staged.append(1) or staging(*a))
    whole = torch.arange(15.0).view(3, 5)

    def run(shard):
        transport = Transport(shard, f"{tmp_path}/r", 60, LateDevice(), shared_gpu=True)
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
