"""The time from new weights on disk to the first token on them: by an update, and by a restart.

python -m benchmarks.updates
"""

import shutil
import tempfile
import time
from pathlib import Path

import typer
from safetensors.torch import load_file, save_file

from shared.model.checkpoint import Checkpoint
from splitserve import LLM, Client, Request, Sampling
from splitserve.settings import DEFAULT_MODEL
from splitserve.tools.bench.comparison import Spread

TARGET = 1 / 3
PROBE = Request(prompt_token_ids=(100, 200, 300), sampling=Sampling(max_tokens=1))


def train(folder: Path) -> None:
    """Changes every weight, the tower's too, which is the most that an update can have to do."""
    for file in folder.glob("*.safetensors"):
        save_file({name: weight * 1.01 for name, weight in load_file(file).items()}, file)


def first_token(client: Client) -> str:
    """Returns the digest of the weights that made it."""
    return list(client.generate(PROBE))[-1].checkpoint_digest


def one_round(folder: Path) -> tuple[float, float]:
    """The restart leaves out the old server's stop, and the update is the new server's first."""
    began = time.perf_counter()
    with LLM(folder) as llm:
        before = first_token(llm)
        restart_s = time.perf_counter() - began
        train(folder)
        began = time.perf_counter()
        llm.update_weights(folder)
        assert first_token(llm) != before
        return time.perf_counter() - began, restart_s


def main(model: str = DEFAULT_MODEL, rounds: int = 5) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = shutil.copytree(Checkpoint.resolve(model).folder, Path(temporary, "model"))
        pairs = [one_round(folder) for _ in range(rounds)]
    ratio = Spread.of([update / restart for update, restart in pairs])
    print(f"update: {Spread.of([update for update, _ in pairs])} s")
    print(f"restart: {Spread.of([restart for _, restart in pairs])} s")
    print(f"ratio: {ratio}; the target is at most {TARGET:.2f}")
    raise typer.Exit(ratio.median > TARGET)


if __name__ == "__main__":
    typer.run(main)
