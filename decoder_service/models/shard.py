"""Which layers, heads and columns of a model belong to which rank."""

from itertools import pairwise

from msgspec import Struct

from decoder_service.models.spec import ModelSpec
from splitserve.protocol.errors import StartupError


class Split(Struct, frozen=True):
    """A dimension, cut into one consecutive share for each of several ranks."""

    shares: tuple[range, ...]
    rank: int

    @classmethod
    def evenly(cls, count: int, ranks: int, rank: int, unit: int = 1) -> "Split":
        """Deal out `count` whole things of `unit` columns each. Earlier ranks take the excess."""
        bounds = (-(-count * index // ranks) * unit for index in range(ranks + 1))
        return cls(tuple(range(start, stop) for start, stop in pairwise(bounds)), rank)

    @property
    def own(self) -> slice:
        share = self.shares[self.rank]
        return slice(share.start, share.stop)


class Shard(Struct, frozen=True):
    """One rank's place in the grid of pipeline stages, context ranks and tensor ranks."""

    stage: int = 0
    stages: int = 1
    tensor_rank: int = 0
    tensor_ranks: int = 1
    context_rank: int = 0
    context_ranks: int = 1

    def __str__(self) -> str:
        context = f", context rank {self.context_rank}" if self.context_ranks > 1 else ""
        return f"stage {self.stage}, tensor rank {self.tensor_rank}{context}"

    @property
    def stage_ranks(self) -> int:
        return self.context_ranks * self.tensor_ranks

    @property
    def ranks(self) -> int:
        return self.stages * self.stage_ranks

    @property
    def index_in_stage(self) -> int:
        """Tensor ranks are neighbours, since they talk the most."""
        return self.context_rank * self.tensor_ranks + self.tensor_rank

    @property
    def index(self) -> int:
        """Among all ranks, stage by stage."""
        return self.stage * self.stage_ranks + self.index_in_stage

    @property
    def first(self) -> bool:
        return self.stage == 0

    @property
    def last(self) -> bool:
        return self.stage == self.stages - 1

    def layers(self, spec: ModelSpec) -> range:
        return Split.evenly(spec.layers, self.stages, self.stage).shares[self.stage]

    def columns(self, count: int, unit: int = 1) -> Split:
        return Split.evenly(count, self.tensor_ranks, self.tensor_rank, unit)

    def heads(self, spec: ModelSpec) -> range:
        return self.columns(spec.heads).shares[self.tensor_rank]

    def kv_heads(self, spec: ModelSpec) -> range:
        """Those that its query heads read. Neighbouring ranks may both hold one."""
        heads, group = self.heads(spec), spec.heads // spec.kv_heads
        return range(heads[0] // group, heads[-1] // group + 1)


def plan_shards(
    spec: ModelSpec, stages: int, tensor_ranks: int, context_ranks: int = 1
) -> tuple[Shard, ...]:
    """Every rank's shard, by its index."""
    for option, used in (
        ("num_kv_shared_layers", any(shape.kv_layer is not None for shape in spec.layer_shapes)),
        ("hidden_size_per_layer_input", spec.per_layer),
    ):
        if used and stages > 1:
            raise StartupError(
                f"--pp is {stages}, but the model's config sets {option}, with which its layers "
                "must share a stage; use --tp."
            )
    delta = spec.delta
    if delta and context_ranks > 1:
        raise StartupError(
            f"--pcp is {context_ranks}, but {spec.family} has recurrent layers, which take a "
            "prompt's tokens one after another; use --tp or --pp."
        )
    for flag, value, most, things in (
        ("--pp", stages, spec.layers, "layers"),
        ("--tp", tensor_ranks, spec.heads, "attention heads"),
        *([("--tp", tensor_ranks, delta.value_heads, "value heads")] if delta else []),
    ):
        if not 1 <= value <= most:
            raise StartupError(
                f"{flag} is {value}, but the model has {most} {things}; use 1 to {most}."
            )
    return tuple(
        Shard(stage, stages, tensor_rank, tensor_ranks, context_rank, context_ranks)
        for stage in range(stages)
        for context_rank in range(context_ranks)
        for tensor_rank in range(tensor_ranks)
    )
