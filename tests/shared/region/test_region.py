import mmap
import multiprocessing
import os
import signal
import stat
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest

from shared.region import (
    AttachError,
    BlocksBusyError,
    Geometry,
    Grant,
    Mapping,
    Region,
    RevokedError,
    RowWrite,
    segment,
)
from splitserve.protocol.errors import StartupError

GEOMETRY = Geometry(blocks=8, block_rows=4, row_bytes=6)
SENTINEL = 0xEE
ALL = tuple(range(GEOMETRY.blocks))
SPAWN = multiprocessing.get_context("spawn")
# Other processes run plain statements, since they cannot import this module by name.
PRELUDE = "import os, signal; from shared.region import *; from shared.region import segment\n"


@pytest.fixture(scope="module")
def elsewhere():
    """Runs statements, with the given variables, in another process."""
    with ProcessPoolExecutor(1, SPAWN) as pool:
        yield lambda code, **variables: pool.submit(exec, PRELUDE + code, variables).result()


@pytest.fixture
def region():
    """A region full of sentinel bytes, with nothing granted."""
    with closing(Region.create(GEOMETRY)) as region:
        with path_of(region.name).open("r+b") as file:
            file.seek(GEOMETRY.data_offset)
            file.write(bytes([SENTINEL]) * (GEOMETRY.size - GEOMETRY.data_offset))
        yield region


@pytest.fixture
def write(elsewhere, region):
    code = "Mapping.attach(name).write(*pieces, wait_s=0.05)"
    return lambda *pieces: elsewhere(code, name=region.name, pieces=pieces)


def path_of(name):
    return Path("/dev/shm", name)


def granted(region, number, *blocks):
    region.grant(number, blocks)
    return Grant(region.name, number, blocks)


def rows(*values):
    return b"".join(bytes([value]) * GEOMETRY.row_bytes for value in values)


def assert_holds(region, expected):
    """`expected` gives the leading rows of some blocks. Every other byte must be a sentinel."""
    size = GEOMETRY.block_rows * GEOMETRY.row_bytes
    blocks = (rows(*expected.get(block, ())).ljust(size, bytes([SENTINEL])) for block in ALL)
    assert path_of(region.name).read_bytes()[GEOMETRY.data_offset :] == b"".join(blocks)


@contextmanager
def stopped_after(code, **variables):
    """A process that has run `code` and then stopped. It is killed on exit."""
    code = f"{PRELUDE}{code}\nsignal.raise_signal(signal.SIGSTOP)"
    process = SPAWN.Process(target=exec, args=(code, variables))
    process.start()
    try:
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        yield
    finally:
        os.kill(process.pid, signal.SIGKILL)
        process.join()


def test_a_write_fills_the_ids_in_their_order_and_fits_exactly(region, write):
    write(RowWrite(granted(region, 1, 6, 0, 3), 0, rows(*range(12))))
    assert_holds(region, {6: [0, 1, 2, 3], 0: [4, 5, 6, 7], 3: [8, 9, 10, 11]})


def test_a_partial_last_block_keeps_its_tail(region, write):
    write(RowWrite(granted(region, 1, 7, 2), 0, rows(1, 2, 3, 4, 5)))
    assert_holds(region, {7: [1, 2, 3, 4], 2: [5]})


def test_a_piece_may_begin_inside_a_block(region, write):
    write(RowWrite(granted(region, 1, 5, 1), 3, rows(7, 8)))
    assert_holds(region, {5: [SENTINEL, SENTINEL, SENTINEL, 7], 1: [8]})


def test_several_items_go_in_one_write(region, write):
    first, second = granted(region, 1, 4), granted(region, 2, 3, 5)
    write(RowWrite(first, 0, rows(1)), RowWrite(second, 0, rows(2, 3, 4, 5, 6)))
    assert_holds(region, {4: [1], 3: [2, 3, 4, 5], 5: [6]})


@pytest.mark.parametrize(
    ("blocks", "first_row", "data", "message"),
    [
        ((1, 2), 0, rows(*range(9)), "do not fit"),
        ((1, 2), 7, rows(1, 2), "do not fit"),
        ((1, 2), -1, rows(1), "do not fit"),
        ((1, 2), 0, rows(1, 2)[:-1], "whole rows"),
        ((1, 8), 0, rows(1), "outside"),
        ((1, -1), 0, rows(1), "outside"),
        ((1, 1), 0, rows(1), "twice"),
    ],
)
def test_a_write_that_does_not_fit_is_refused_whole(
    region, write, blocks, first_row, data, message
):
    good = RowWrite(granted(region, 1, 0), 0, rows(1))
    region.grant(2, (1, 2))
    with pytest.raises(ValueError, match=message):
        write(good, RowWrite(Grant(region.name, 2, blocks), first_row, data))
    assert_holds(region, {})


@pytest.mark.parametrize("number", [0, 1])
def test_no_grant_no_write(region, write, number):
    with pytest.raises(RevokedError):
        write(RowWrite(Grant(region.name, number, (0,)), 0, rows(1)))
    assert_holds(region, {})


def test_a_grant_of_another_region_allows_nothing(region, write):
    region.grant(1, (0,))
    with pytest.raises(RevokedError):
        write(RowWrite(Grant(segment.PREFIX + "0" * 32, 1, (0,)), 0, rows(1)))
    assert_holds(region, {})


def test_a_revoked_grant_writes_nothing_even_when_its_blocks_are_granted_anew(region, write):
    stale = granted(region, 1, 2, 3)
    assert region.revoke([3]) == []
    with pytest.raises(RevokedError):
        write(RowWrite(stale, 0, rows(*[9] * 8)))
    write(RowWrite(granted(region, 2, 3), 0, rows(1)))
    with pytest.raises(RevokedError):
        write(RowWrite(stale, 4, rows(9)))
    assert region.revoke([3]) == []
    assert_holds(region, {3: [1]})


def test_a_block_cannot_be_granted_again_before_it_is_revoked(region):
    region.grant(1, (2,))
    with pytest.raises(ValueError, match="still granted"):
        region.grant(2, (1, 2))
    region.grant(3, (1,))


def test_a_stopped_writer_keeps_its_own_blocks_busy_until_it_dies(region, write):
    grant = granted(region, 1, 1, 2, 3)
    code = "mapping = Mapping.attach(name); assert segment.try_lock_blocks(mapping._fd, [2])"
    with stopped_after(code, name=region.name):
        with pytest.raises(BlocksBusyError):
            write(RowWrite(grant, 0, rows(*range(12))))
        assert region.revoke(grant.blocks) == [2]
        write(RowWrite(granted(region, 2, 1), 0, rows(5)))
    assert region.revoke([2]) == []
    assert_holds(region, {1: [5]})


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint16"])
def test_rows_come_back_with_the_same_bytes_shape_and_dtype(elsewhere, dtype):
    sent = np.frombuffer(np.random.default_rng(0).bytes(23 * 40), dtype).reshape(23, -1)
    with closing(Region.create(Geometry(9, 5, 40))) as region:
        grant = granted(region, 1, 8, 0, 4, 5, 2)
        code = "Mapping.attach(grant.segment).write(RowWrite(grant, 0, sent.data))"
        elsewhere(code, grant=grant, sent=sent)
        with closing(Mapping.attach(region.name, read_only=True)) as mapping:
            whole, part = np.zeros_like(sent), np.zeros_like(sent[7:19])
            mapping.read(grant.blocks, 0, whole.data)
            mapping.read(grant.blocks, 7, part.data)
            assert mapping.geometry == region.geometry
    assert (whole.tobytes(), part.tobytes()) == (sent.tobytes(), sent[7:19].tobytes())


def test_the_segment_is_private_and_its_pages_are_reserved(region):
    with closing(Region.create(Geometry(64, 16, 1024))) as large:
        status = path_of(large.name).stat()
    assert stat.S_IMODE(status.st_mode) == 0o600
    assert status.st_blocks * 512 >= large.geometry.size
    assert large.name != region.name


def test_a_region_too_large_for_shared_memory_stops_the_start_with_the_fix(monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda size: f"{os.getpid():032x}")
    room = os.statvfs("/dev/shm")
    blocks = room.f_blocks * room.f_frsize // 2**20 + 1
    if room.f_blocks == 0:
        pytest.skip("/dev/shm has no size limit")
    with pytest.raises(StartupError, match=r"MiB free; enlarge it .*--shm-size.*--region-size"):
        Region.create(Geometry(blocks, 1024, 1024))
    assert not list(Path("/dev/shm").glob(f"*{os.getpid():032x}"))


def test_shutdown_frees_the_pages_under_a_mapping_and_is_safe_to_repeat(region):
    grant = granted(region, 1, 0)
    with closing(Mapping.attach(region.name)) as mapping:
        assert mapping.owner_alive
        region.close()
        region.close()
        assert not mapping.owner_alive and not path_of(region.name).exists()
        with pytest.raises(RevokedError):
            mapping.write(RowWrite(grant, 0, rows(1)))
        assert os.fstat(mapping._fd).st_blocks == 0
    mapping.close()
    with pytest.raises(RevokedError):
        mapping.write(RowWrite(grant, 0, rows(1)))


def test_shutdown_releases_even_if_the_name_is_already_gone(region):
    with closing(Mapping.attach(region.name)) as mapping:
        path_of(region.name).unlink()
        region.close()
        assert not mapping.owner_alive and os.fstat(mapping._fd).st_blocks == 0


def test_a_writer_that_copies_by_itself_is_fenced_and_holds_the_lock_until_it_is_done(region):
    grant, data = granted(region, 1, 5, 1), rows(7, 8)
    with closing(Mapping.attach(region.name)) as mapping:
        with mapping.writing(grant, 3, len(data)) as views:
            assert region.revoke(grant.blocks) == [5, 1]
            for block, part in views:
                block[:] = data[part]
        assert region.revoke(grant.blocks) == []
        with pytest.raises(RevokedError), mapping.writing(grant, 3, len(data)):
            pass
    assert_holds(region, {5: (SENTINEL, SENTINEL, SENTINEL, 7), 1: (8,)})


def test_a_mapping_is_pinned_once_and_unpinned_before_it_is_unmapped(region):
    def pin(pages):
        log.append(len(pages))
        return lambda: log.append(region.name in Path("/proc/self/maps").read_text())

    log, mapping = [], Mapping.attach(region.name)
    for step in (mapping.pin, mapping.pin, lambda _: mapping.close(), mapping.pin):
        step(pin)
    assert log == [GEOMETRY.size, True]


def test_a_start_sweeps_the_segments_of_dead_owners_and_no_others(region, tmp_path):
    code = "region = Region.create(geometry); note.write_text(region.name)"
    with stopped_after(code, geometry=GEOMETRY, note=tmp_path / "name"):
        orphan = Mapping.attach((tmp_path / "name").read_text())
        Region.create(GEOMETRY).close()
        assert orphan.owner_alive and path_of(orphan.name).exists()
    with closing(orphan):
        assert not orphan.owner_alive
        Region.create(GEOMETRY).close()
        assert not path_of(orphan.name).exists() and os.fstat(orphan._fd).st_blocks == 0
    assert_holds(region, {})


@pytest.mark.parametrize("name", ["", "other", "../x", segment.PREFIX + "0" * 32])
def test_only_an_existing_region_can_be_attached(name):
    with pytest.raises(AttachError):
        Mapping.attach(name)


@pytest.mark.parametrize(("offset", "message"), [(0, "header"), (8, "version"), (24, "size")])
def test_a_segment_with_a_foreign_header_is_not_attached(region, offset, message):
    with path_of(region.name).open("r+b") as file, mmap.mmap(file.fileno(), 0) as pages:
        pages[offset] += 1
    with pytest.raises(AttachError, match=message):
        Mapping.attach(region.name)
