"""The encoder's weights on their device, and the identity that decoders check."""

import gc
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from encoder_service.families import Adapter, Setup, load_adapter
from shared import heap
from shared.device import Copy, Device, open_device, resolve
from shared.model.checkpoint import Checkpoint
from shared.model.fingerprint import fingerprint
from shared.ops import Ops, load_ops
from splitserve.protocol.errors import StartupError
from splitserve.settings import EncoderSettings

# Enough to fill a large GPU, in a few hundred MiB. On the CPU one piece keeps every core busy, and
# a batch would only delay its first piece and whatever is more urgent.
_BATCH_PATCHES = {"cuda": 8192, "cpu": 0}


@dataclass
class EncoderModel:
    settings: EncoderSettings
    checkpoint: Checkpoint
    digest: str  # of the checkpoint
    dtype: str
    device: Device
    ops: Ops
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
        with ThreadPoolExecutor(1) as beside:
            digest = beside.submit(checkpoint.digest)
            model = cls(settings, checkpoint, "", dtype, device, load_ops(device.place))
            model.loaded = model._read(checkpoint)
        heap.trim()
        model.digest = digest.result()
        model.fingerprint = model._fingerprint_with(model.loaded)
        model.batch_rows = _BATCH_PATCHES[device.place.type] // model.loaded.patches_per_row
        return model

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

    def _read(self, checkpoint: Checkpoint) -> Adapter[Any]:
        dtype, most_pixels = getattr(torch, self.dtype), self.settings.max_image_pixels
        with self.device.loading():
            return load_adapter(Setup(checkpoint, dtype, self.ops, most_pixels, self.device.place))

    def _read_again(self) -> Adapter[Any]:
        if not self.checkpoint.has_changed():
            adapter = self._read(self.checkpoint)
            if self._fingerprint_with(adapter) == self.fingerprint:
                return adapter
        raise StartupError("The checkpoint has changed since the start.")

    def _fingerprint_with(self, adapter: Adapter[Any]) -> str:
        hardware = self.device.kind, self.ops.name, self.ops.build
        return fingerprint(self.digest, self.dtype, adapter.preprocessing, *hardware)
