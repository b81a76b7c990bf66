"""A real server on a GPU, beside the limits of that GPU and beside transformers.

    python -m benchmarks.gpu [--size 8B] [--size 2B] [-- FLAGS OF SERVE]
    python -m benchmarks.gpu --size tiny --device cpu    # checks the benchmark itself

The weights are seeded, in Qwen3-VL's shapes, so it needs no network. 8B takes about 60 GB of the
GPU and 18 GB of temporary files. The targets are for that size.
"""

import base64
import io
import json
import random
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import PIL.Image
import torch
import transformers
import typer

from benchmarks.gpu_limits import LibraryStep, copy_bytes_per_s, fastest, seconds
from shared.device import resolve
from splitserve.tools.bench.comparison import MIN_ROUNDS, Spread
from tests.support.pictures import picture
from tests.support.servers import serve
from tests.support.sized_models import SIZES, TINY, save_sized

SAMPLED = {
    "temperature": 0.8,
    "top_p": 0.9,
    "logprobs": 5,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "repetition_penalty": 1.1,
}


@dataclass(frozen=True)
class Scale:
    streams: int = 128
    prompt_tokens: int = 16
    new_tokens: int = 256
    prefill_tokens: int = 8000
    picture_side: int = 1024
    copy_bytes: int = 2 << 30

    @property
    def mean_context(self) -> int:
        return self.prompt_tokens + self.new_tokens // 2


SMALL = Scale(streams=3, new_tokens=8, prefill_tokens=600, picture_side=256, copy_bytes=1 << 20)


class Caller:
    """Sends fresh requests in OpenAI's protocol, and checks each one's `usage`."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def decode_tokens_per_s(self, streams: int, scale: Scale, **sampling: Any) -> float:
        """From the first token of any stream to the last of all."""

        def stream(_: int) -> tuple[float, float]:
            return self._complete(scale.prompt_tokens, scale.new_tokens, **sampling)

        with ThreadPoolExecutor(streams) as threads:
            firsts, lasts = zip(*threads.map(stream, range(streams)), strict=True)
        return streams * (scale.new_tokens - 1) / (max(lasts) - min(firsts))

    def prefill_tokens_per_s(self, tokens: int) -> float:
        began = time.perf_counter()
        first, _ = self._complete(tokens, 1)
        return tokens / (first - began)

    def prompt_ids(self, photo: bytes) -> list[int]:
        with self._post("/tokenize", messages=_about(photo)) as response:
            return json.load(response)["tokens"]

    def first_token_s(self, photo: bytes, prompt_tokens: int) -> float:
        body = {"messages": _about(photo), "max_tokens": 1, "temperature": 0}
        began = time.perf_counter()
        with self._post("/v1/chat/completions", **body) as response:
            usage = json.load(response)["usage"]
        assert usage["prompt_tokens"] == prompt_tokens, usage
        return time.perf_counter() - began

    def _complete(self, prompt_tokens: int, tokens: int, **sampling: Any) -> tuple[float, float]:
        """When the first and the last event came. Parsing the others would load this process."""
        body = {
            "prompt": random.choices(range(256), k=prompt_tokens),
            "max_tokens": tokens,
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        with self._post("/v1/completions", **body | sampling) as response:
            events, first = response.readline(), time.perf_counter()
            events, last = events + response.read(), time.perf_counter()
        *_, final, _done = events.strip().split(b"\n\n")
        usage = json.loads(final.removeprefix(b"data:")).get("usage", {})
        counts = usage.get("prompt_tokens"), usage.get("completion_tokens")
        assert counts == (prompt_tokens, tokens), final
        return first, last

    def _post(self, path: str, **body: Any) -> Any:
        headers = {"content-type": "application/json"}
        request = urllib.request.Request(self._url + path, json.dumps(body).encode(), headers)
        return self._opener.open(request, timeout=300)


def _about(photo: bytes) -> list[dict[str, Any]]:
    url = "data:image/jpeg;base64," + base64.b64encode(photo).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    return [{"role": "user", "content": parts}]


def transformers_first_token_s(model: Any, processor: Any, photo: bytes, ids: list[int]) -> float:
    """From the file's bytes. transformers itself checks that `ids` have room for its rows."""
    began = time.perf_counter()
    inputs = processor(PIL.Image.open(io.BytesIO(photo)), return_tensors="pt").to(model.device)
    prompt = torch.tensor([ids], device=model.device)
    kinds = (prompt == model.config.image_token_id).int()
    output = model(input_ids=prompt, mm_token_type_ids=kinds, **inputs, logits_to_keep=1)
    output.logits.argmax().item()
    return time.perf_counter() - began


def compare(
    name: str, unit: str, target: float, rounds: int, **sides: Callable[[int], float]
) -> None:
    """Runs our side and its yardstick in turns, and prints the ratio of their medians."""
    figures = [[measure(number) for measure in sides.values()] for number in range(rounds + 1)]
    ours, theirs = map(Spread.of, zip(*figures[1:], strict=True))  # the first round warms up
    ratio = theirs.median / ours.median if unit == "ms" else ours.median / theirs.median
    outcome = "too few rounds" if rounds < MIN_ROUNDS else "met" if ratio >= target else "missed"
    we, they = sides
    print(f"{name}: {ratio:.2f}, target {target:.2f}: {outcome}")
    print(f"    {unit}: {we} {ours}, {they} {theirs}", flush=True)


def measure(caller: Caller, model: Any, folder: Path, scale: Scale, rounds: int) -> None:
    place, step = model.device, LibraryStep(model)
    step_gb = step.bytes_read(scale.mean_context) / 1e9
    compare(
        *("One stream", "GB/s", 0.75, rounds),
        splitserve=lambda _: step_gb * caller.decode_tokens_per_s(1, scale),
        copy=lambda _: copy_bytes_per_s(scale.copy_bytes, place) / 1e9,
    )

    def greedy(_: int) -> float:
        return caller.decode_tokens_per_s(scale.streams, scale)

    attention, decode = fastest(step.decode(scale.streams, scale.mean_context), place)
    compare(
        *(f"{scale.streams} streams, greedy", "tokens/s", 0.85, rounds),
        splitserve=greedy,
        **{f"the step with {attention}": lambda _: scale.streams / seconds(decode, place)},
    )

    tokens = scale.prefill_tokens
    attention, prefill = fastest(step.prefill(tokens), place)
    compare(
        *(f"Prefill of {tokens:,} tokens", "tokens/s", 0.85, rounds),
        splitserve=lambda _: caller.prefill_tokens_per_s(tokens),
        **{f"the step with {attention}": lambda _: tokens / seconds(prefill, place)},
    )

    size = (scale.picture_side,) * 2
    *photos, spare = (picture(seed, size, "JPEG") for seed in range(rounds + 2))
    ids = caller.prompt_ids(spare)
    has_torchvision = transformers.utils.is_torchvision_available()
    kind = "Qwen2VLImageProcessor" if has_torchvision else "Qwen2VLImageProcessorPil"
    processor = getattr(transformers, kind).from_pretrained(folder)
    compare(
        *("A picture, to the first token", "ms", 1.5, rounds),
        splitserve=lambda n: 1e3 * caller.first_token_s(photos[n], len(ids)),
        transformers=lambda n: 1e3 * transformers_first_token_s(model, processor, photos[n], ids),
    )

    compare(
        *(f"{scale.streams} streams, sampled", "tokens/s", 0.9, rounds),
        sampled=lambda _: caller.decode_tokens_per_s(scale.streams, scale, **SAMPLED),
        greedy=greedy,
    )


def run(size: str, device: str, rounds: int, flags: list[str]) -> None:
    place, scale = resolve(device), SMALL if size == TINY else Scale()
    if place.type == "cuda":
        torch.cuda.set_device(place)
        torch.cuda.empty_cache()  # of the size before
    name = torch.cuda.get_device_name(place) if place.type == "cuda" else "the CPU"
    print(f"Qwen3-VL-{size} on {name}, with torch {torch.__version__}", flush=True)
    # By default the cache would take the memory that the yardsticks need.
    cache_tokens = max(2 * scale.streams * scale.new_tokens, 4096)
    with tempfile.TemporaryDirectory() as folder:
        model = save_sized(size, Path(folder), place)
        flags = [f"--device={device}", f"--kv-cache-tokens={cache_tokens}", "--speculate=0", *flags]
        with serve(folder, *flags) as server:
            measure(Caller(server.http_url), model, Path(folder), scale, rounds)


def main(
    flags: Annotated[list[str] | None, typer.Argument(help="For `splitserve serve`.")] = None,
    size: Annotated[list[str] | None, typer.Option(help="8B, 2B or tiny. Repeats.")] = None,
    device: str = "cuda:0",
    rounds: Annotated[int, typer.Option(min=1)] = MIN_ROUNDS,
) -> None:
    if not set(size or ()) <= {*SIZES, TINY}:
        raise typer.BadParameter(f"choose from {', '.join(SIZES)} and {TINY}", param_hint="--size")
    for each in size or SIZES:
        run(each, device, rounds, flags or [])


if __name__ == "__main__":
    typer.run(main)
