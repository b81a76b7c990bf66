"""One stream from splitserve, over HTTP, against transformers' `generate`, interleaved.

python -m benchmarks.generate
"""

import asyncio
import time

import torch
import typer
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.variants import settings_for
from splitserve.launcher import launch
from splitserve.settings import DEFAULT_MODEL
from splitserve.tools.bench.comparison import Spread
from splitserve.tools.bench.endpoint import Endpoint
from splitserve.tools.bench.inputs import FreshInputs
from splitserve.tools.bench.workloads import OUTPUT_TOKENS, SHORT_PROMPT_WORDS


async def compare(url: str, model: str, rounds: int, tokens: int) -> dict[str, Spread]:
    processor = AutoProcessor.from_pretrained(model)
    # Without bfloat16 instructions, transformers may be faster in float32.
    references = {
        f"transformers, {dtype}": AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)
        for dtype in ("bfloat16", "float32")
    }
    rates: dict[str, list[float]] = {name: [] for name in ("splitserve", *references)}
    async with Endpoint(url, model) as endpoint:
        for number in range(rounds + 1):
            count = tokens if number else 4  # the first round only warms up
            content = FreshInputs(str(number)).text(SHORT_PROMPT_WORDS)
            reply = await endpoint.complete(content, count)
            rates["splitserve"].append(count / reply.total_s)
            text = processor.apply_chat_template(
                [{"role": "user", "content": content}], add_generation_prompt=True
            )
            prompt = processor(text=text, return_tensors="pt")
            assert prompt.input_ids.numel() == reply.usage.prompt_tokens
            for name, reference in references.items():
                began = time.perf_counter()
                with torch.inference_mode():
                    ids = reference.generate(
                        **prompt, do_sample=False, min_new_tokens=count, max_new_tokens=count
                    )
                rates[name].append(count / (time.perf_counter() - began))
                assert ids.numel() == reply.usage.prompt_tokens + count
    return {name: Spread.of(values[1:]) for name, values in rates.items()}


def main(model: str = DEFAULT_MODEL, rounds: int = 5, tokens: int = OUTPUT_TOKENS) -> None:
    with launch(settings_for(model, num_encoders=0)) as server:
        rates = asyncio.run(compare(server.http_url, model, rounds, tokens))
    ours = rates.pop("splitserve")
    print(f"splitserve: {ours} tokens/s")
    for name, rate in rates.items():
        print(f"{name}: {rate} tokens/s; splitserve is {ours.median / rate.median:.2f}x as fast")


if __name__ == "__main__":
    typer.run(main)
