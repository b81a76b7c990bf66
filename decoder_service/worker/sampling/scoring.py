"""What is reported about a row: log-probabilities and digests."""

import numpy as np
import torch
from blake3 import blake3

from decoder_service.plan import Score
from decoder_service.worker.sampling.ranking import Row, best, rank
from shared.ops import Ops


def score(ops: Ops, logits: Row, token: int, alternatives: int) -> Score:
    """`token` under the model's own `logits`. Prompts and answers both come through here."""
    row = torch.from_numpy(logits[None]).to(ops.device)
    normalised = torch.empty_like(row)
    ops.log_softmax(row, normalised)
    logprobs = normalised.cpu().numpy()[0]
    top: tuple[tuple[int, float], ...] = ()
    if alternatives:
        # By logits, as the greedy choice is: rounding can make unequal log-probabilities equal.
        ids = best(logits, alternatives)
        ids = ids[np.argsort(-logits[ids], kind="stable")]
        top = tuple(zip(ids.tolist(), logprobs[ids].tolist(), strict=True))
    return Score(float(logprobs[token]), rank(logits, token), top)


def digest(row: Row) -> str:
    return blake3(row.tobytes()).hexdigest(16)
