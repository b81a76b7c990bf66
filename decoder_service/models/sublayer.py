"""What a kind of mixer or feed-forward must provide, and what it is given.

A kind is one file in `mixers/` or `feed_forwards/`, listed in that package's `KINDS`. The engine
reads its weight names before any rank starts, so it must not import torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from decoder_service.models.cache.shapes import CacheShape
from decoder_service.models.shard import Shard, Split
from decoder_service.models.spec import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

    from shared.model.quantization.matrix import Matrix
    from shared.ops import AttentionMetadata, KVCache, Ops, Routing
    from shared.ops.states import StateMetadata

Shapes = dict[str, tuple[int, ...]]


class AllGather(NamedTuple):
    """Each tensor rank has computed its own columns of `matrix`, and now needs the others'."""

    matrix: "Tensor"
    split: Split


class GatherRows(NamedTuple):
    """Each context rank has computed its `own` rows, and now needs the others' in `parts`."""

    parts: "Tensor"  # [context ranks, rows, width]
    own: "Tensor"


Call = Callable[[], object] | AllGather | GatherRows
GatherKV = Callable[["Tensor", "KVCache", "Tensor"], Iterator[Call]]  # `KVGather.calls`


class BufferShape(NamedTuple):
    width: int
    operand: bool = False  # only products read it, so the backend may keep it in a smaller dtype


class LayerReader(Protocol):
    """Reads one layer's weights. Names are relative to the layer, without `.weight`."""

    spec: ModelSpec  # with this layer's shapes
    shard: Shard
    ops: "Ops"
    index: int  # of the layer, in the whole model

    def tensor(self, name: str) -> "Tensor":
        """One in the dtype, by a name that keeps its `.weight`, if it has one."""

    def floats(self, *parts: tuple[str, slice]) -> "Tensor":
        """These (name, rows) end to end, in float32 on the device, never rounded to the dtype."""

    def matrices(self, name: str, transposed: bool = False) -> "Sequence[Matrix]":
        """For `Ops.pack`: a matrix, or each of a stack. If it is quantised, it stays so."""

    def served(self, matrix: "Matrix") -> "Matrix":
        """Quantised, if `--quantization` asks for it. Each row's codes depend on that row alone."""

    def norm(self, name: str) -> "Tensor": ...

    def linear(
        self, *parts: tuple[str, slice], as_stored: bool = False
    ) -> "tuple[Matrix, Tensor | None]":
        """The weight and the bias of these (name, output columns), side by side.

        The weight is `served`, unless it is asked for `as_stored`.
        """

    def indices(self, values: list[int]) -> "Tensor":
        """An int32 vector on the device."""


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    """A step's rows. Every tensor stays in place from step to step, and has that many rows."""

    ops: "Ops"
    metadata: "AttentionMetadata"  # with the page table of this layer's cache
    states: "StateMetadata | None"  # if the model has recurrent layers
    angles: "list[tuple[Tensor, Tensor]]"  # cosines and sines, for each of the model's ropes
    buffers: "Mapping[str, Tensor]"  # all layers share them
    routing: "Routing | None"  # and this, if the model has experts
    gather_kv: "GatherKV | None"  # if context ranks have divided the step


class Sublayer(ABC):
    """Half a layer, with one rank's share of its weights. The layer adds norms and residuals."""

    own_norms: ClassVar[bool] = False
    """If so, the layer adds none, and gives it the whole hidden state as x, out and residual."""

    @staticmethod
    @abstractmethod
    def weight_shapes(spec: ModelSpec) -> Shapes:
        """Its tensors in the checkpoint, by their names within a layer."""

    @abstractmethod
    def __init__(self, reader: LayerReader) -> None: ...

    @abstractmethod
    def tensors(self) -> "Iterator[Tensor]":
        """All the memory that it holds."""

    @abstractmethod
    def buffers(self) -> dict[str, BufferShape]:
        """What it needs in `ForwardBatch.buffers`. Layers may differ in a buffer's width."""

    @abstractmethod
    def calls(
        self, batch: ForwardBatch, cache: Any, x: "Tensor", out: "Tensor", residual: "Tensor | None"
    ) -> Iterator[Call]:
        """The calls that compute out = sublayer(x) + residual, for this rank's columns of `out`.

        They are listed once for a row count, and then replayed for every step of that size.
        """

    @staticmethod
    def cache_shape(spec: ModelSpec, shard: Shard, index: int) -> CacheShape:
        """What the mixer of layer `index` keeps between steps. `calls` gets it as `cache`."""
        return None


def linear_shapes(name: str, outputs: int, inputs: int, bias: bool) -> Shapes:
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})
