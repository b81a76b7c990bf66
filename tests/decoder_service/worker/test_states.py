import numpy as np

from decoder_service.models.cache.layout import lay_out
from decoder_service.models.cache.shapes import KVShape, StateShape
from decoder_service.worker.states import StateInputs
from shared.device.cpu import CpuDevice

# A page has 512 floats, and so holds two of the three pieces.
LAYOUT = lay_out([{0: KVShape(1, 16), 1: StateShape(((3, 200),))}], 0, itemsize=4, context=999)


def test_a_run_stores_its_state_at_each_boundary_and_at_its_end():
    states = StateInputs(LAYOUT, slots=2, max_rows=8, device=CpuDevice())
    for slot, unit, pages in (0, 0, (3, 4)), (1, 1, (5, 6)), (1, 2, (8, 7)):
        states.assign(slot, unit, pages)

    def place(*chunks):
        """Each row's count, and where the first piece of what it reads and writes lies."""
        states.place(*np.array(chunks).T)
        runs = states.metadata
        entries = runs.reads.tolist(), runs.writes.tolist()
        pages = ([e if e < 0 else states.offsets[e, 0] // 512 for e in row] for row in entries)
        return runs.counts.tolist(), *pages

    assert place((1, 510, 4), (0, 0, 2)) == (
        [4, 0, 0, 0, 2, 0, 0, 0],
        [5, 5, 5, 5, -1, -1, -1, -1],
        [-1, 5, -1, 8, -1, 3, -1, -1],
    )
    assert place((1, 512, 1)) == ([1] + [0] * 7, [5] + [-1] * 7, [8] + [-1] * 7)
    assert states.offsets[states.metadata.writes[0]].tolist() == [8 * 512, 8 * 512 + 208, 7 * 512]
