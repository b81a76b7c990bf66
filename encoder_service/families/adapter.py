"""What the encoder service asks of a model family."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

import msgspec
import torch
from torch import Tensor, nn

from encoder_service import tower
from encoder_service.families import configs
from shared.model.checkpoint import Checkpoint
from shared.model.layout import Layout, MediaItem
from shared.model.tower_hash import TowerHash
from shared.ops import Ops
from splitserve.protocol.errors import InvalidRequestError

Input = TypeVar("Input")
Options = TypeVar("Options", bound=msgspec.Struct)

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Setup:
    """All that an adapter is built from. It notes what is read, which is what names the tower."""

    checkpoint: Checkpoint
    dtype: torch.dtype
    ops: Ops
    max_image_pixels: int
    device: torch.device = _CPU  # the one that `ops` computes on
    quantization: str | None = None
    processors: dict[str, type[msgspec.Struct]] = field(default_factory=dict)
    weights: TowerHash = field(default_factory=TowerHash)

    def read_processor(self, part: str, record: type[Options]) -> Options:
        self.processors[part] = record
        return configs.read_processor(self.checkpoint, part, record)

    def load(self, module: nn.Module, *prefixes: str) -> None:
        tower.load_weights(
            module, self.checkpoint, self.dtype, self.quantization, prefixes, self.weights
        )


class Adapter(ABC, Generic[Input]):
    """Takes an item through three stages, which run side by side on threads of their own.

    `describe` and `prepare` raise InvalidRequestError for bad media or options.
    """

    kinds: ClassVar[tuple[str, ...]]

    preprocessing: str
    """All that the rows depend on beside weights, config and build: settings and libraries."""

    piece_rows: int
    """The most that one piece can have."""

    patches_per_row: int
    """How many positions in the tower make one row. They decide a piece's cost."""

    def __init__(self, setup: Setup, *loaded: nn.Module) -> None:
        """Swaps the kernels into the parts of the tower, which have their weights."""
        self._device, self._max_pixels = setup.device, setup.max_image_pixels
        self._parts = nn.ModuleList(loaded)
        tower.swap_in_kernels(self._parts, setup.ops)

    @abstractmethod
    def describe(self, item: MediaItem) -> Layout:
        """Read no more of the file than the layout needs. Several threads may call it at once."""

    @abstractmethod
    def prepare(self, item: MediaItem, first_piece: int = 0) -> Iterator[Input]:
        """Decode the file into one input for each piece of its layout, from `first_piece` on.

        Several threads may call it at once, and take turns on one iterator.
        """

    @abstractmethod
    def compute(self, *pieces: Input) -> Tensor:
        """Run the tower on pieces of any items, each of which gets the bits that it has alone.

        Returns all their rows in order, as float32 [rows, row_width] that last until the next call.
        """

    @abstractmethod
    def largest_piece(self) -> Input:
        """A blank input that takes as much memory to compute as any can."""

    def check_options(self, options: dict[str, Any]) -> None:
        """Raises InvalidRequestError for `mm_processor_kwargs` that are bad whatever the file."""
        read_options(options, NoOptions)

    def weights(self) -> Iterator[Tensor]:
        return tower.weights_of(self._parts)

    def release_buffers(self) -> None:
        """Free the scratch memory. It grows again with the next piece."""
        tower.release_buffers(self._parts)

    def _options(self, item: MediaItem, record: type[Options]) -> Options:
        """Check an item's kind, and its `mm_processor_kwargs` against the family's record."""
        if item.kind not in self.kinds:
            raise InvalidRequestError(
                f"This model takes no {item.kind[:32]!r}, only {' and '.join(self.kinds)}."
            )
        return read_options(item.options, record)


def read_options(options: dict[str, Any], record: type[Options]) -> Options:
    known = record.__struct_fields__
    for name in options:
        if name not in known:
            raise InvalidRequestError(
                f"mm_processor_kwargs has {name[:64]!r}, which this model does not take; "
                f"it takes {' and '.join(known) or 'none'}."
            )
    try:
        return msgspec.convert(options, record)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"mm_processor_kwargs is not valid: {error!s:.200}.") from None


class NoOptions(msgspec.Struct, frozen=True):
    pass
