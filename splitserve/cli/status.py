"""`splitserve status`."""

from collections.abc import Iterator
from typing import Annotated

import msgspec
import typer
from msgspec.structs import astuple

from splitserve.cli.target import DEFAULT_SERVER, ApiKey, CaFile, Server, Target, Tls
from splitserve.protocol.records import AutotuneResult, MemoryBudget, PoolStatus, Status
from splitserve.protocol.terminal import one_line


def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    server: Server = DEFAULT_SERVER,
    api_key: ApiKey = None,
    tls: Tls = False,
    ca_file: CaFile = None,
) -> None:
    """Show what a server is doing."""
    with Target(server, api_key, tls, ca_file).client() as client:
        current = client.status()
    if as_json:
        print(msgspec.json.encode(current).decode())
        return
    for label, text in _rows(current):
        print(f"{label:12} {one_line(text)}")


def _rows(status: Status) -> Iterator[tuple[str, str]]:
    waiting = [f"{count} for {reason}" for reason, count in status.waiting.items() if count]
    yield "state", status.state
    if status.checkpoint_digest:
        updates = f"{status.weight_updates} updates{', one under way' if status.updating else ''}"
        yield "weights", f"{status.checkpoint_digest[:12]}, {updates}"
    yield "running", str(status.running)
    yield "waiting", ", ".join(waiting) or "0"
    yield "preemptions", str(status.preemptions)
    yield "restarts", str(status.restarts)
    yield "KV cache", _pool(status.kv_cache, "pages")
    if len(status.kv_cache_held) > 1:
        kinds = sorted(status.kv_cache_held.items())
        yield "  held", ", ".join(f"{pages} for {kind.replace('_', ' ')}" for kind, pages in kinds)
    if status.region.total:
        yield "region", f"{_pool(status.region, 'blocks')}, {status.region.quarantined} quarantined"
    for encoder in status.encoders:
        calls = f"{encoder.active_calls} calls, {encoder.pending_pieces} pieces to go"
        yield "encoder", f"{encoder.address}, pid {encoder.pid}, {calls}, {encoder.state}"
    for host in status.hosts:
        known = filter(None, (str(host.node_rank), host.hostname, host.address, host.state))
        yield "host", ", ".join(known)
    shown: set[AutotuneResult] = set()
    for worker in status.workers:
        place = f"stage {worker.stage}, rank {worker.tensor_rank}"
        if status.workers[-1].context_rank:
            place += f", context rank {worker.context_rank}"
        if status.hosts:
            place += f", host {worker.node_rank}"
        yield "worker", f"{place}, pid {worker.pid}, {worker.device}, {worker.kernels} kernels"
        yield "  memory", _budget(worker.memory)
        for result in worker.autotune:
            if result not in shown:  # ranks on one kind of device mostly share their results
                shown.add(result)
                yield from _autotune(result)


def _autotune(result: AutotuneResult) -> Iterator[tuple[str, str]]:
    yield "  kept", f"{result.subject}: {result.kept}, {result.speedup:.2f} times the plain speed"
    for candidate in result.dropped:
        yield "  dropped", f"{result.subject}: {candidate.name}, which {candidate.reason}"


def _budget(memory: MemoryBudget) -> str:
    share, weights, step, outside, kv_cache = (f"{size / 2**20:,.0f}" for size in astuple(memory))
    return (
        f"a share of {share} MiB: {weights} weights, {step} largest step, "
        f"{outside} outside torch, {kv_cache} KV cache"
    )


def _pool(pool: PoolStatus, unit: str) -> str:
    return f"{pool.total} {unit}: {pool.free} free, {pool.cached} cached, {pool.held} held"
