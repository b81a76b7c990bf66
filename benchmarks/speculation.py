"""Speculation against `--speculate 0`: where drafts should hit, and where they should cost nothing.

    python -m benchmarks.speculation

Answers end where the model ends them, since under `ignore_eos` it would repeat itself. Every round
sends the same prompts, and neither server has a prefix cache. A figure counts only if both servers
gave the same text, and that of `copy` only if the text is the passage.
"""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

import typer

from benchmarks.targets import announce
from benchmarks.variants import Output, Settle, variants
from splitserve.settings import ServerSettings
from splitserve.tools.bench.endpoint import BenchError
from splitserve.tools.bench.workloads import OUTPUT_TOKENS, Figure, Turn, output_rate, together

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FLAGS = {
    "default": {"speculate": ServerSettings.speculate, "prefix_cache": False},
    "--speculate 0": {"speculate": 0, "prefix_cache": False},
}
LEAST_LIKENESS = 0.9

PASSAGE = (
    "The ferry to the outer islands leaves the harbour at seven, unless fog lies on the sound. "
    "Its crew of four loads mail, flour, diesel and whatever the shops have ordered, and then "
    "waits a few minutes for the schoolteacher, who is always late. During the crossing most "
    "passengers stay below, where a stove keeps the cabin warm and coffee costs almost nothing. "
    "Those who go on deck may see seals on the rocks near the lighthouse, or a line of geese "
    "heading south in autumn. The first stop has no pier, so a small boat rows out to collect "
    "the parcels. At the second, half the village comes down to help, because the arrival is "
    "the only event of the day. By noon the captain has turned for home with empty barrels, "
    "crates of smoked fish and a list of things that were forgotten. Nobody has grown rich from "
    "this route in eighty years, yet every proposal to close it has been voted down."
)
COPY = f"Repeat the following text exactly, word for word.\n\n{PASSAGE}"

_SUBJECTS = (
    *("a lighthouse keeper", "a lost dog", "a young baker", "a journey by train"),
    *("an old violin", "a flooded town", "a night in the desert", "two rival gardeners"),
    *("a retired sailor", "a broken clock", "a mountain rescue", "the last day of school"),
    *("a travelling circus", "a stolen painting", "a winter on a farm", "a message in a bottle"),
)
STORIES = tuple(f"Write a long story about {subject}." for subject in _SUBJECTS)


def likeness(text: str, original: str) -> float:
    """The share of both texts' words that they have in common, in order."""
    return difflib.SequenceMatcher(None, text.split(), original.split(), autojunk=False).ratio()


@dataclass
class SameAnswers:
    """A workload that holds every server, in every round, to the first answers that it got."""

    metric: str
    prompts: Sequence[str]
    most_tokens: int
    original: str | None = None
    _first: list[str] = field(default_factory=list, init=False)

    async def __call__(self, turn: Turn) -> list[Figure]:
        prompts = ([{"type": "text", "text": prompt}] for prompt in self.prompts)
        replies = await together(turn.endpoint, prompts, self.most_tokens, ignore_eos=False)
        self.check([reply.text for reply in replies])
        return [output_rate(self.metric, replies)]

    def check(self, answers: list[str]) -> None:
        self._first = self._first or answers
        for answer, first in zip(answers, self._first, strict=True):
            if answer != first:
                raise BenchError(f"the answers differ: {answer!r} after {first!r}")
            if self.original and likeness(answer, self.original) < LEAST_LIKENESS:
                raise BenchError(f"the model did not copy the passage: {answer!r}")


def main(
    model: str = MODEL,
    rounds: int = 5,
    tokens: Annotated[
        int, typer.Option(help="The most in each of 16 streams. One alone gets twice as many.")
    ] = OUTPUT_TOKENS,
    settle: Settle = 6,
    output: Output = None,
) -> None:
    suites = {
        "copy": [SameAnswers("single", [COPY], 2 * tokens, PASSAGE)],
        "prose": [
            SameAnswers("single", STORIES[:1], 2 * tokens),
            SameAnswers("batch", STORIES, tokens),
        ],
    }
    runs = []
    with variants(model, FLAGS) as running:
        for suite, listed in suites.items():
            workloads = {each.metric: each for each in listed}
            servers = [running.server(name, *workloads) for name in FLAGS]
            runs.append(running.measure(suite, servers, rounds, settle, output, workloads))
    raise typer.Exit(0 if announce(runs) else 1)


if __name__ == "__main__":
    typer.run(main)
