import pytest
from msgspec import structs

from decoder_service.plan import Chunk, NewSequence, SamplerSpec, SlidingPages
from decoder_service.worker.inputs import InputBatch
from shared.device.cpu import CpuDevice
from tests.support.ranks import starts


@pytest.fixture
def inputs(tiny):
    [config] = starts(tiny, max_num_seqs=4)
    config = structs.replace(config, spec=structs.replace(config.spec, longest_span=4))
    inputs = InputBatch(config, CpuDevice())
    for slot in 0, 3:
        inputs.open(NewSequence(slot, tuple(range(slot, 40)), 30, SamplerSpec(), spans=((2, 6),)))
    return inputs


def test_chunks_lie_end_to_end_and_padding_follows_them(inputs):
    rows = inputs.tensors.metadata
    inputs.place(
        (Chunk(3, 0, 7, False, new_pages=(5,)), Chunk(0, 0, 16, False, new_pages=(2,))), 23
    )
    assert rows.last_visible[:9].tolist() == [0, 1, 5, 5, 5, 5, 6, 0, 1]
    inputs.place((Chunk(0, 16, 2, False, new_pages=(8,)), Chunk(3, 7, 1, False)), 5)
    assert rows.slots[:5].tolist() == [0, 0, 3, -1, -1]
    assert rows.positions[:5].tolist() == rows.last_visible[:5].tolist() == [16, 17, 7, 0, 0]
    assert (rows.page_table[0, :2].tolist(), rows.page_table[3, 0]) == ([2, 8], 5)


@pytest.mark.parametrize(
    ("count", "message"), [(4, "cuts the span from 2 to 6"), (17, "past its slot's pages")]
)
def test_a_chunk_that_the_kernels_would_get_wrong_is_refused(inputs, count, message):
    with pytest.raises(ValueError, match=message):
        inputs.place((Chunk(0, 0, count, False, new_pages=(1,)),), count)


def test_a_windows_pages_go_to_its_own_tables_and_a_chunk_past_them_is_refused(tiny):
    [config] = starts(tiny, max_num_seqs=2)
    spec = structs.replace(config.spec, windows=(8, 8, 8, None))
    inputs = InputBatch(structs.replace(config, spec=spec), CpuDevice())
    inputs.open(NewSequence(1, tuple(range(60)), 60, SamplerSpec()))
    window = SlidingPages(0, first_unit=1, units=((5, 6, 7), (8, 9, 10)))
    inputs.place((Chunk(1, 32, 16, False, new_pages=(1, 2, 3, 4), sliding=(window,)),), 16)
    tables = inputs.tensors.page_tables[:, 1, :4].tolist()
    assert tables == [[1, 2, 3, 4], [0, 5, 8, 0], [0, 6, 9, 0], [0, 7, 10, 0]]
    with pytest.raises(ValueError, match="past its slot's window"):
        inputs.place((Chunk(1, 48, 1, False),), 1)
