from splitserve import AutotuneResult, DroppedCandidate, HostStatus, Status, WorkerStatus
from splitserve.cli.status import _rows
from splitserve.protocol.wire import from_proto, to_proto
from splitserve.v1 import admin_pb2


def test_status_shows_once_what_the_ranks_kept_and_dropped():
    dropped = (DroppedCandidate("wide", "ended its process"),)
    result = AutotuneResult(subject="a product", kept="narrow", speedup=2.5, dropped=dropped)
    workers = tuple(
        WorkerStatus(
            pid=1, stage=0, tensor_rank=rank, device="cuda:0", kernels="triton", autotune=(result,)
        )
        for rank in (0, 1)
    )
    status = Status(state="ready", workers=workers)
    assert from_proto(to_proto(status, admin_pb2.Status), Status) == status
    assert [row for row in _rows(status) if "a product" in row[1]] == [
        ("  kept", "a product: narrow, 2.50 times the plain speed"),
        ("  dropped", "a product: wide, which ended its process"),
    ]


def test_status_names_context_ranks_only_if_there_are_several():
    def places(ranks):
        common = {"pid": 1, "stage": 0, "tensor_rank": 0, "device": "cpu", "kernels": "avx2"}
        workers = tuple(WorkerStatus(**common, context_rank=rank) for rank in range(ranks))
        status = from_proto(
            to_proto(Status(state="ready", workers=workers), admin_pb2.Status), Status
        )
        return [text.partition(", pid")[0] for name, text in _rows(status) if name == "worker"]

    assert places(1) == ["stage 0, rank 0"]
    assert places(2) == [f"stage 0, rank 0, context rank {rank}" for rank in (0, 1)]


def test_status_names_each_host_and_the_ranks_on_it():
    hosts = (
        HostStatus(node_rank=1, state="joined", hostname="b", address="10.0.0.2"),
        HostStatus(node_rank=2, state="awaited"),
    )
    worker = WorkerStatus(pid=1, stage=1, tensor_rank=0, device="cpu", kernels="avx2", node_rank=1)
    status = Status(state="ready", hosts=hosts, workers=(worker,))
    assert from_proto(to_proto(status, admin_pb2.Status), Status) == status
    rows = list(_rows(status))
    assert [text for name, text in rows if name == "host"] == [
        "1, b, 10.0.0.2, joined",
        "2, awaited",
    ]
    assert dict(rows)["worker"].startswith("stage 1, rank 0, host 1, pid 1")


def test_status_divides_the_held_pages_only_among_several_kinds_of_cache():
    status = Status(state="ready", kv_cache_held={"sliding_window": 3, "full_attention": 9})
    assert from_proto(to_proto(status, admin_pb2.Status), Status) == status
    assert dict(_rows(status))["  held"] == "9 for full attention, 3 for sliding window"
    assert "  held" not in dict(_rows(Status(state="ready", kv_cache_held={"full_attention": 9})))
