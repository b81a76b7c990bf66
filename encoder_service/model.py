"""The encoder's weights on their device, and the identity that decoders check."""

import gc
import math
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from blake3 import blake3
from msgspec import Struct, json
from torch import Tensor

from encoder_service.families import Adapter, Setup, load_adapter
from encoder_service.families.configs import tower_settings
from shared import heap
from shared.device import Copy, Device, open_device, resolve
from shared.model.checkpoint import Checkpoint
from shared.model.fingerprint import fingerprint
from shared.model.snapshot import TOWER_FILES, Files
from shared.ops import Ops, load_ops
from splitserve.protocol.errors import StartupError
from splitserve.settings import EncoderSettings

# Enough to fill a large GPU, in a few hundred MiB. On the CPU one piece keeps every core busy, and
# a batch would only delay its first piece and whatever is more urgent.
_BATCH_PATCHES = {"cuda": 8192, "cpu": 0}


@dataclass(frozen=True)
class Tower:
    """All of it but the values of its weights, and so all that an update keeps."""

    files: Files = field(compare=False)  # as they were read, since a trainer may save over them
    processors: dict[str, type[Struct]]
    settings: dict[str, Any]  # what counts in those files
    preprocessing: str  # as the adapter itself has read it
    weight_names: frozenset[str]


@dataclass
class EncoderModel:
    settings: EncoderSettings
    checkpoint: Checkpoint
    digest: str  # of the checkpoint; empty once an update has replaced the tower
    dtype: str
    device: Device
    ops: Ops
    tower: Tower
    weights_digest: str = ""  # of tower and projector
    tower_digest: str = ""  # of those, and their settings
    fingerprint: str = ""
    batch_rows: int = 0  # the most in pieces that run together; a larger piece runs alone
    loaded: Adapter[Any] | None = None  # None in a sleep of level 2
    _bring_back: Callable[[], None] | None = None  # set in a sleep of level 1
    _from_start: bool = True

    @classmethod
    def load(cls, checkpoint: Checkpoint, settings: EncoderSettings) -> Self:
        torch.set_num_threads(1)  # the bits of torch's own operations change with their threads
        dtype = checkpoint.dtype(settings.dtype)
        device = open_device(resolve(settings.device))
        ops = load_ops(device.place)
        with ThreadPoolExecutor(1) as beside:
            digest = beside.submit(checkpoint.digest)
            adapter, tower, weights_digest = _read(checkpoint, settings, dtype, device, ops)
        heap.trim()
        model = cls(
            settings, checkpoint, digest.result(), dtype, device, ops, tower, loaded=adapter
        )
        model.weights_digest = weights_digest
        model.tower_digest, model.fingerprint = model.identity_with(weights_digest)
        model.batch_rows = _BATCH_PATCHES[device.place.type] // adapter.patches_per_row
        return model

    def identity_with(self, weights_digest: str) -> tuple[str, str]:
        """The tower's digest and the fingerprint that it would have with those weights."""
        facts = json.encode([weights_digest, self.tower.settings], order="sorted")
        tower_digest = blake3(facts).hexdigest()
        # The media libraries are other code on another architecture, and use the C library's math.
        host = platform.machine(), *platform.libc_ver()
        hardware = self.device.kind, self.ops.arithmetic, self.ops.build, *host
        precision = self.dtype, self.settings.quantization or ""
        parts = tower_digest, *precision, self.tower.preprocessing, *hardware
        return tower_digest, fingerprint(*parts)

    def use(self, checkpoint: Checkpoint, weights_digest: str) -> None:
        """Where the next wake from level 2 reads. Other weights need that sleep first."""
        self.checkpoint = checkpoint
        if weights_digest != self.weights_digest:
            assert self.loaded is None
            self.digest, self.weights_digest = "", weights_digest
            self.tower_digest, self.fingerprint = self.identity_with(weights_digest)

    @property
    def adapter(self) -> Adapter[Any]:
        assert self.loaded is not None, "The weights have been dropped."
        return self.loaded

    def row_bytes(self, row_width: int) -> int:
        return row_width * int(getattr(torch, self.dtype).itemsize)

    def largest_batch(self) -> list[Any]:
        """Blank pieces that take as much memory to compute as any batch can."""
        count = max(math.ceil(self.batch_rows / self.adapter.piece_rows), 1)
        return [self.adapter.largest_piece()] * count

    def rows(self, *pieces: Any) -> Tensor:
        """The pieces' rows in order, as bytes on the device. They last until the next call."""
        rows = self.adapter.compute(*pieces).to(getattr(torch, self.dtype)).contiguous()
        self.device.synchronize()  # or a copy would wait for the tower while it holds a lock
        return rows.view(-1).view(torch.uint8)

    def fetch(self, rows: Tensor) -> bytes:
        host = bytearray(len(rows))
        self.device.copy_out([Copy(memoryview(host), rows)])
        return bytes(host)

    def sleep(self, level: int) -> None:
        """Level 1 moves the weights to the host, and level 2 drops them. May be repeated."""
        self.device.synchronize()
        if level == 2:
            self.loaded = self._bring_back = None
            if self._from_start:  # a start hides all that it has loaded from the collector
                self._from_start = False
                gc.unfreeze()
                gc.collect()
                gc.freeze()
        elif self.loaded is not None and self._bring_back is None:
            self.loaded.release_buffers()
            self._bring_back = self.device.offload(self.loaded.weights())
        self.device.release()

    def wake(self) -> None:
        """May be repeated, also after it has failed."""
        if self._bring_back is not None:
            with self.device.loading():
                self._bring_back()
            self._bring_back = None
        elif self.loaded is None:
            self.loaded = self._read_again()
        self.device.release()

    def _read_again(self) -> Adapter[Any]:
        """The language model beside the tower may have changed."""
        checkpoint = Checkpoint(self.checkpoint.folder, self.checkpoint.origin)
        adapter, tower, digest = _read(checkpoint, self.settings, self.dtype, self.device, self.ops)
        if (digest, tower) != (self.weights_digest, self.tower):
            raise StartupError("The checkpoint's tower has changed.")
        return adapter


def _read(
    checkpoint: Checkpoint, settings: EncoderSettings, dtype: str, device: Device, ops: Ops
) -> tuple[Adapter[Any], Tower, str]:
    """The digest is of the very weights that were loaded, whoever writes the files meanwhile."""
    files = checkpoint.read_files(*TOWER_FILES)
    most_pixels, quantization = settings.max_image_pixels, settings.quantization
    setup = Setup(checkpoint, getattr(torch, dtype), ops, most_pixels, device.place, quantization)
    with device.loading():
        adapter = load_adapter(setup)
    counted, names = tower_settings(checkpoint, setup.processors), frozenset(setup.weights.shapes)
    tower = Tower(files, setup.processors, counted, adapter.preprocessing, names)
    return adapter, tower, setup.weights.hexdigest()
