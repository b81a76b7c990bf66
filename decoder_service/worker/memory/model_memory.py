"""What a rank keeps on its device, from the start through every sleep, wake and update."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import torch
from msgspec import structs

from decoder_service.models.cache.storage import Caches
from decoder_service.models.program import Peers
from decoder_service.models.spec import ModelSpec
from decoder_service.models.weights import Weights, load_weights, overwrite_weights
from decoder_service.worker.memory import budget
from decoder_service.worker.memory.graph_trial import GraphTrial
from decoder_service.worker.memory.profile_run import NewRunner, profile_run
from decoder_service.worker.messages import MemoryState, RankConfig
from decoder_service.worker.runner import ModelRunner
from shared import cores
from shared.device import Device, MemoryUsage
from shared.model.checkpoint import Checkpoint
from shared.model.quantization.stored import StoredWeights
from shared.ops import Ops, load_ops
from shared.ops.autotune import PLAIN, autotune
from shared.ops.tuning import choose_tiles
from splitserve.protocol.records import AutotuneResult, MemoryBudget

_GRAPH_TRIAL_S = 30.0


class ModelMemory:
    """It starts empty. `initialize` sizes the cache, and wakes it for the first time."""

    def __init__(
        self, config: RankConfig, device: Device, ops: Ops, new_runner: NewRunner, peers: Peers
    ) -> None:
        self._config, self._device, self._ops = config, device, ops
        self._new_runner, self._peers = new_runner, peers
        self._graphs = False  # until the device has proved them
        self._dtype: torch.dtype = getattr(torch, config.dtype)
        self._weights: Weights | None = None
        self._bring_back: Callable[[], None] | None = None  # while the weights are on the host
        self._caches: Caches | None = None
        self.kv_pages = 0
        self.autotuned: tuple[AutotuneResult, ...] = ()
        self.runner: ModelRunner | None = None  # while both are on the device

    def initialize(self, ranks: int, region_bytes: int) -> MemoryBudget:
        """`ranks` use this device, and this one may hold copies of `region_bytes` of rows."""
        config, device = self._config, self._device
        self.set_memory_state(MemoryState(kv_cache=False))
        assert self._weights is not None
        usage = self._measure_step()  # which also shows the kernels the shapes to choose tiles for
        if device.captures_graphs and not config.settings.enforce_eager:
            self._autotune()
            usage = self._measure_step()  # now with the tiles' binaries and the graphs
        weights_bytes = sum(tensor.nbytes for tensor in self._weights.tensors())
        outside_bytes = max(0, usage.held_bytes - weights_bytes)
        on_cpu = device.place.type == "cpu"
        if on_cpu:  # the rest of the service lives in the same memory
            engine_bytes = _parent_bytes() if config.settings.executor == "process" else 0
            outside_bytes += engine_bytes // ranks + region_bytes // config.shard.stage_ranks
        found = budget.Measurements(
            memory=device.memory(),
            on_cpu=on_cpu,
            ranks=ranks,
            weights_bytes=weights_bytes,
            step_bytes=usage.peak_bytes - usage.held_bytes + region_bytes,
            outside_bytes=outside_bytes,
        )
        divided = budget.divide(config, found)
        self.kv_pages = divided.kv_cache_bytes // budget.page_bytes(config)
        self.set_memory_state(MemoryState())
        return divided

    def set_memory_state(self, wanted: MemoryState) -> None:
        """If this raises, asking for the earlier state again gives back what it had taken."""
        if wanted != MemoryState() and self.runner is not None:
            self.runner.close()
            self.runner = None
        if not wanted.kv_cache:
            self._caches = None
        if wanted.weights == "disk":
            self._weights = self._bring_back = None
        elif wanted.weights == "host" and self._weights and not self._bring_back:
            self._bring_back = self._device.offload(self._weights.tensors())
        if wanted.weights == "device" or wanted.kv_cache:
            with self._device.loading():
                self._allocate(wanted)

    def replace_weights(self, folder: str, spec: ModelSpec) -> None:
        """In a sleep the device is another's, so the wake reads them."""
        self._config = structs.replace(self._config, folder=folder, spec=spec)
        if self._weights is None or self._bring_back is not None:
            self._weights = self._bring_back = None
            return
        # Our own would pack the temporary copies beside the weights, on pages that then stay.
        ops = load_ops(self._device.place, self._ops.name)
        with cores.working(), self._device.loading():
            source = Checkpoint(folder).reader()
            overwrite_weights(self._weights, source, spec, self._config.shard, ops)

    def _measure_step(self) -> MemoryUsage:
        assert self._weights is not None
        parts = self._config, self._weights, self._ops, self._new_runner, self._graphs
        with cores.working(), ExitStack() as stack:
            usage = self._device.measure(lambda: stack.enter_context(closing(profile_run(*parts))))
        self._device.release()
        return usage

    def _autotune(self) -> None:
        device, ops = self._device, self._ops
        [graphs] = autotune(device, ops, [GraphTrial.of(self._config)], _GRAPH_TRIAL_S)
        self.autotuned = graphs, *choose_tiles(device, ops, decoding=True)
        self._graphs = graphs.kept != PLAIN

    def _allocate(self, wanted: MemoryState) -> None:
        spec, shard, ops = self._config.spec, self._config.shard, self._ops
        if wanted.weights == "device":
            if self._weights is None:
                source = StoredWeights(Checkpoint(self._config.folder)).read
                quantization = self._config.settings.quantization
                self._weights = load_weights(source, spec, shard, self._dtype, ops, quantization)
            elif self._bring_back is not None:
                self._bring_back()
                self._bring_back = None
        if wanted.kv_cache and self._caches is None:
            layout = self._config.cache_layout()
            self._caches = Caches(layout, ops, max(1, self.kv_pages), self._dtype)
        if wanted == MemoryState() and self.runner is None:
            assert self._weights is not None and self._caches is not None
            self.runner = self._new_runner(self._weights, self._caches, self._peers)
            if self._graphs:
                self.runner.capture_graphs()


def _parent_bytes() -> int:
    """The anonymous memory of the process that started this one."""
    with suppress(OSError, ValueError):
        _, resident, from_files, *_ = Path(f"/proc/{os.getppid()}/statm").read_text().split()
        return (int(resident) - int(from_files)) * os.sysconf("SC_PAGESIZE")
    return 0
