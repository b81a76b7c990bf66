"""Which rank a span is reported for. Ranks only measure; the engine makes their spans."""

from typing import NamedTuple


class RankId(NamedTuple):
    stage: int
    tensor_rank: int
    context_rank: int
    pid: int
