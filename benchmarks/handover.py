"""Embedding rows from one process to another: through the region, or inside gRPC messages.

    python -m benchmarks.handover

Each way is one call over a Unix socket, timed until the rows are in the caller's own buffer.
The region's time includes the grant, the fenced write, the acknowledgement and the revocation.
"""

import functools
import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import msgspec
import typer
from google.protobuf.wrappers_pb2 import BytesValue

from shared.region import Geometry, Grant, Mapping, Region, RowWrite
from splitserve.tools.bench.comparison import Spread

ROW_BYTES = 576 * 2  # SmolVLM-256M in bfloat16
BLOCK_ROWS = 64
SIZES_MB = (1, 100)


def produce(address: str, segment: str, rows: bytes) -> None:
    mapping = Mapping.attach(segment)

    def through_region(request: bytes, _: object) -> bytes:
        mapping.write(RowWrite(msgspec.msgpack.decode(request, type=Grant), 0, rows))
        return b""

    def in_message(*_: object) -> bytes:
        return BytesValue(value=rows).SerializeToString()

    handlers = {
        each.__name__: grpc.unary_unary_rpc_method_handler(each)
        for each in (through_region, in_message)
    }
    server = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("Rows", handlers)]
    )
    server.add_insecure_port(address)
    server.start()
    server.wait_for_termination()


def consume(address: str, region: Region, rows: bytes, rounds: int) -> dict[str, Spread]:
    mapping = Mapping.attach(region.name, read_only=True)
    blocks = tuple(range(region.geometry.blocks))
    numbers: Iterator[int] = itertools.count(1)
    buffer = memoryview(bytearray(len(rows)))
    options = [("grpc.max_receive_message_length", -1), ("grpc.initial_reconnect_backoff_ms", 100)]
    with grpc.insecure_channel(address, options) as channel:
        write, fetch = (
            functools.partial(channel.unary_unary(method), timeout=60, wait_for_ready=True)
            for method in ("/Rows/through_region", "/Rows/in_message")
        )

        def through_region() -> None:
            grant = Grant(region.name, next(numbers), blocks)
            region.grant(grant.number, blocks)
            write(msgspec.msgpack.encode(grant))
            region.revoke(blocks)
            mapping.read(blocks, 0, buffer)

        def in_message() -> None:
            buffer[:] = BytesValue.FromString(fetch(b"")).value

        ways = {"region": through_region, "gRPC message": in_message}
        times: dict[str, list[float]] = {name: [] for name in ways}
        for _, (name, way) in itertools.product(range(rounds + 1), ways.items()):
            buffer[:] = bytes(len(rows))
            began = time.perf_counter()
            way()
            times[name].append(1e3 * (time.perf_counter() - began))
            assert buffer.obj == rows
    mapping.close()
    return {name: Spread.of(values[1:]) for name, values in times.items()}  # the first warms up


def main(rounds: int = 15) -> None:
    for size_mb in SIZES_MB:
        count = size_mb * 10**6 // ROW_BYTES
        rows = os.urandom(count * ROW_BYTES)
        region = Region.create(Geometry(-(-count // BLOCK_ROWS), BLOCK_ROWS, ROW_BYTES))
        with tempfile.TemporaryDirectory() as folder:
            address = f"unix:{folder}/rows"
            producer = multiprocessing.get_context("spawn").Process(
                target=produce, args=(address, region.name, rows), daemon=True
            )
            try:
                producer.start()
                times = consume(address, region, rows, rounds)
            finally:
                region.close()
                producer.kill()
        for name, spread in times.items():
            ratio = spread.median / times["region"].median
            print(f"{size_mb} MB, {name}: {spread} ms, {ratio:.1f}x")


if __name__ == "__main__":
    typer.run(main)
