"""What is reported about a row: log-probabilities and digests."""

from collections.abc import Sequence

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from decoder_service.plan import Score
from shared.ops.sampling.interface import SCORE_HEAD


def score_width(alternatives: int) -> int:
    return SCORE_HEAD + 2 * alternatives


@np.errstate(all="ignore")  # what the device left unwritten may be anything
def read_scores(packed: NDArray[np.int32], alternatives: Sequence[int]) -> list[Score | None]:
    """From the `out` of `SamplerOps.score`. Prompts and answers both come through here."""
    floats = packed.view(np.float32)
    highest, log_total = floats[:, :1], floats[:, 1:2]
    ids, logits = packed[:, SCORE_HEAD::2], floats[:, SCORE_HEAD + 1 :: 2]
    written = np.arange(ids.shape[1]) < np.array(alternatives)[:, None]
    # By logits, as the greedy choice is: rounding can make unequal log-probabilities equal.
    order = np.argsort(np.where(written, -logits, np.nan), kind="stable")
    by_row = (
        alternatives,
        (floats[:, 2:3] - highest - log_total)[:, 0].tolist(),
        packed[:, 3].tolist(),
        np.take_along_axis(ids, order, 1).tolist(),
        np.take_along_axis(logits - highest - log_total, order, 1).tolist(),
    )
    return [
        None if count < 0 else Score(own, rank, tuple(zip(best[:count], logprobs, strict=False)))
        for count, own, rank, best, logprobs in zip(*by_row, strict=True)
    ]


def digest(row: NDArray[np.float32]) -> str:
    return blake3(row.tobytes()).hexdigest(16)
