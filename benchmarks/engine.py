"""The CPU time that the engine's process spends on each streamed token, with all its threads.

    python -m benchmarks.engine

The model is tiny and has one layer, so that steps come about as fast as on a GPU. To measure
another version of the server, put its folder in PYTHONPATH.
"""

import asyncio
import json
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import grpc
import httpx
import typer
from safetensors.numpy import load_file, save_file

from splitserve.protocol import wire
from tests.support.calls import CHAT, chat_body, question
from tests.support.servers import Service, start
from tests.support.tiny_model import tiny_checkpoint

ANSWER_TOKENS = 4000  # nearly the model's context; the streams are cancelled long before

Stream = Callable[[Service], AsyncIterator[int]]
"""Asks for an answer, and yields the number of messages in each read. It parses none."""


async def over_http(server: Service) -> AsyncIterator[int]:
    url = urlsplit(server.http_url)
    body = json.dumps(chat_body("Hi", max_tokens=ANSWER_TOKENS, ignore_eos=True, stream=True))
    head = f"POST {CHAT} HTTP/1.1\r\nhost: {url.netloc}\r\nconnection: close\r\n"
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    with closing(writer):
        writer.write(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
        while data := await reader.read(2**16):
            yield data.count(b"data: ")


async def over_grpc(server: Service) -> AsyncIterator[int]:
    request = wire.request_to_proto(question("Hi", max_tokens=ANSWER_TOKENS, ignore_eos=True))
    async with grpc.aio.insecure_channel(server.grpc_address) as channel:  # all share a connection
        generate = channel.unary_stream("/splitserve.v1.Inference/Generate")
        async for _ in generate(request.SerializeToString()):
            yield 1


class Counts(NamedTuple):
    seconds: float
    cpu_seconds: float
    tokens: float
    messages: float


async def measure(server: Service, stream: Stream, streams: int, seconds: float) -> Counts:
    """Over some seconds, after all streams have begun and before any has ended."""
    messages = [0] * streams
    opening = asyncio.Semaphore(32)  # gRPC may cancel a larger burst on a server that is behind

    async def read(index: int) -> None:
        reads = stream(server)
        async with opening:
            await anext(reads)
        async for count in reads:
            messages[index] += count

    async def counts() -> Counts:
        page = (await http.get("/metrics")).text
        cpu, tokens = (
            float(re.findall(rf"^{name}\S* (\S+)", page, re.MULTILINE)[0])
            for name in ("process_cpu_seconds_total", "splitserve_generated_tokens_total")
        )
        return Counts(asyncio.get_running_loop().time(), cpu, tokens, sum(messages))

    async with (
        httpx.AsyncClient(base_url=server.http_url, trust_env=False, timeout=60) as http,
        asyncio.TaskGroup() as group,
    ):
        readers = [group.create_task(read(index)) for index in range(streams)]
        while min(messages) < 4 and not any(reader.done() for reader in readers):
            await asyncio.sleep(0.1)
        first = await counts()
        await asyncio.sleep(seconds)
        last = await counts()
        assert not any(reader.done() for reader in readers), "a stream has ended; lower --seconds"
        for reader in readers:
            reader.cancel()
    return Counts(*(after - before for before, after in zip(first, last, strict=True)))


def with_layers(folder: Path, layers: int) -> Path:
    """A copy of the tiny model with only its first layers."""
    shutil.copytree(tiny_checkpoint(), folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["num_hidden_layers"] = layers
    (folder / "config.json").write_text(json.dumps(config))
    weights = load_file(folder / "model.safetensors")
    for name in list(weights):
        if (found := re.search(r"text_model\.layers\.(\d+)", name)) and int(found[1]) >= layers:
            del weights[name]
    save_file(weights, folder / "model.safetensors")
    return folder


def main(streams: int = 256, seconds: float = 5, layers: int = 1) -> None:
    room = (f"--max-num-seqs={streams}", f"--kv-cache-tokens={(streams + 1) * ANSWER_TOKENS}")
    flags = ("--grpc-port=0", "--http-port=0", "--speculate=0", *room)
    with (
        tempfile.TemporaryDirectory() as folder,
        start("decoder", with_layers(Path(folder), layers), *flags) as server,
    ):
        server.wait_until_listening()
        server.wait_until(server.is_ready)
        for name, stream in (("HTTP", over_http), ("gRPC", over_grpc)):
            spent = asyncio.run(measure(server, stream, streams, seconds))
            each = spent.cpu_seconds / spent.tokens
            print(
                f"{name}, {streams} streams: {1e6 * each:.1f} µs a token, "
                f"{1e3 * each * streams:.2f} ms a step, "
                f"{spent.tokens / spent.messages:.2f} tokens a message, "
                f"{spent.tokens / spent.seconds:,.0f} tokens/s",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
