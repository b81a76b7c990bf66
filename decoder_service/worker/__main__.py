"""A rank as a process: `python -P -m decoder_service.worker SOCKET RANK`."""

import os
import queue
import resource
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress

import grpc
from msgspec import msgpack

from decoder_service.tokenizer.grammar import RANK_STACK_BYTES
from decoder_service.worker.messages import (
    CHANNEL_OPTIONS,
    METHOD,
    RANK_HEADER,
    SERVICE,
    Command,
    RankConfig,
    Report,
)
from shared import heap
from shared.telemetry import logs


def _listen(stream: Iterator[Command], commands: queue.SimpleQueue[Command | None]) -> None:
    """Read ahead of the rank, and end the process with the stream, whatever the rank is doing."""
    try:
        for command in stream:
            commands.put(command)
    finally:
        os._exit(0)  # a rank owns nothing that outlasts it


def _raise_stack_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    if 0 <= soft < RANK_STACK_BYTES:
        with suppress(ValueError):  # the hard limit is lower
            resource.setrlimit(resource.RLIMIT_STACK, (RANK_STACK_BYTES, hard))


def main(socket: str, rank: str) -> None:
    # The pipeline's depth bounds both.
    commands: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
    reports: queue.SimpleQueue[Report] = queue.SimpleQueue()
    channel = grpc.insecure_channel(f"unix:{socket}", CHANNEL_OPTIONS)
    attach = channel.stream_stream(
        f"/{SERVICE}/{METHOD}", msgpack.encode, msgpack.Decoder(Command).decode
    )
    stream = attach(iter(reports.get, None), metadata=((RANK_HEADER, rank),))
    listener = threading.Thread(target=_listen, args=(stream, commands), daemon=True)
    listener.start()

    _raise_stack_limit()
    heap.begin_loading()
    # torch takes seconds to load, and the listener must already notice if the engine dies.
    from decoder_service.worker.serve import serve

    heap.end_loading()
    config = commands.get()
    assert isinstance(config, RankConfig)
    logs.configure(config.settings.log_level, config.settings.log_format)
    serve(config, commands, reports.put)
    listener.join()  # the engine closes the stream once it has read the failure


if __name__ == "__main__":
    main(*sys.argv[1:])
