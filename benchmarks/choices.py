"""The time until all choices of a long prompt have their first tokens, against that of one.

python -m benchmarks.choices
"""

import random
import time

import typer

from benchmarks.variants import settings_for
from splitserve import Client, Request, Sampling
from splitserve.launcher import launch
from splitserve.settings import DEFAULT_MODEL
from splitserve.tools.bench.comparison import Spread

TARGET = 1.2
ANSWER_TOKENS = 16  # so that the earlier choices are decoding while the later ones start
TEXT_IDS = range(100, 400)


def first_tokens_s(client: Client, tokens: int, choices: int, seed: int) -> float:
    """Each seed gives a prompt that is in no cache."""
    prompt = tuple(random.Random(seed).choices(TEXT_IDS, k=tokens))
    sampling = Sampling(n=choices, max_tokens=ANSWER_TOKENS, ignore_eos=True, seed=seed)
    began, firsts = time.perf_counter(), dict[int, float]()
    for reply in client.generate(Request(prompt_token_ids=prompt, sampling=sampling)):
        firsts.setdefault(reply.index, time.perf_counter() - began)
    assert len(firsts) == choices and reply.usage and not reply.usage.cached_tokens
    return max(firsts.values())


def main(model: str = DEFAULT_MODEL, rounds: int = 5, tokens: int = 2000, choices: int = 8) -> None:
    with launch(settings_for(model)) as server, Client(server.grpc_address) as client:
        first_tokens_s(client, 64, choices, seed=0)  # only warms up
        pairs = [
            (
                first_tokens_s(client, tokens, 1, seed),
                first_tokens_s(client, tokens, choices, seed + rounds),
            )
            for seed in range(1, rounds + 1)
        ]
    ratio = Spread.of([many / one for one, many in pairs])
    print(f"1 choice: {Spread.of([one for one, _ in pairs])} s")
    print(f"{choices} choices: {Spread.of([many for _, many in pairs])} s")
    print(f"ratio: {ratio}; the target is at most {TARGET}")
    raise typer.Exit(ratio.median > TARGET)


if __name__ == "__main__":
    typer.run(main)
