"""`--quantization int8`: a new photo against bfloat16, and one stream against llama.cpp's Q8_0.

    python -m benchmarks.int8 [--peer URL]

The peer serves the language model's weights in Q8_0, in OpenAI's protocol. Without one, the stream
has nothing to be held against.
"""

from typing import Annotated

import typer

from benchmarks.targets import announce
from benchmarks.variants import Output, Settle, variants
from splitserve.settings import DEFAULT_MODEL
from splitserve.tools.bench.rounds import Server

FLAGS = {"int8": {"quantization": "int8"}, "bfloat16": {"dtype": "bfloat16"}}


def main(
    peer: Annotated[str | None, typer.Option(metavar="URL", help="llama.cpp, in Q8_0.")] = None,
    model: str = DEFAULT_MODEL,
    rounds: int = 5,
    settle: Settle = 6,
    output: Output = None,
) -> None:
    with variants(model, FLAGS) as running:
        servers = [
            running.server("int8", "single", "new-photo"),
            running.server("bfloat16", "new-photo"),
            *([Server("Q8_0", peer, frozenset({"single"}))] if peer else []),
        ]
        results = running.measure("int8", servers, rounds, settle, output)
    raise typer.Exit(0 if announce([results]) else 1)


if __name__ == "__main__":
    typer.run(main)
