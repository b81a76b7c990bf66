"""An NVIDIA GPU as a device."""

import ctypes
import gc
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import torch
from numpy.typing import NDArray
from torch import Tensor

from shared import heap
from shared.device.copier import Copier
from shared.device.interface import Copy, Device, Event, Memory, MemoryUsage
from shared.device.lock import DeviceLock
from splitserve.protocol.errors import StartupError

# CUDA reports only the whole device's free memory, and that only once the context exists. So a
# process cannot measure its own context, and this much is set aside for it.
CONTEXT_BYTES = 640 << 20

_OLDEST = (8, 0)
_PORTABLE = 0x01  # CU_MEMHOSTREGISTER_PORTABLE


class CudaDriver:
    """A copy stream beside the default stream, on which every thread computes."""

    def __init__(self, place: torch.device) -> None:
        self._place = place
        self._copies = torch.cuda.Stream(place)
        # Not the runtime's cudaHostRegister: a refusal would stay behind as its "last error",
        # which torch raises at the next kernel launch and offers no call to clear.
        self._library = ctypes.CDLL("libcuda.so.1")

    def register(self, address: int, size: int) -> None:
        flags = ctypes.c_uint(_PORTABLE)
        self._call("cuMemHostRegister_v2", ctypes.c_void_p(address), ctypes.c_size_t(size), flags)

    def unregister(self, address: int) -> None:
        self._call("cuMemHostUnregister", ctypes.c_void_p(address))

    def staging(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def enqueue(self, copies: Sequence[tuple[Tensor, Tensor]]) -> Event:
        with torch.cuda.device(self._place), torch.cuda.stream(self._copies):
            for target, source in copies:
                target.copy_(source, non_blocking=True)
            event: Event = self._copies.record_event()
        return event

    def copies_wait_for_computing(self) -> None:
        self._copies.wait_stream(torch.cuda.current_stream(self._place))

    def computing_waits_for(self, event: Event) -> None:
        assert isinstance(event, torch.cuda.Event)
        torch.cuda.current_stream(self._place).wait_event(event)

    def synchronize(self) -> None:
        torch.cuda.current_stream(self._place).synchronize()
        self._copies.synchronize()

    def _call(self, function: str, *arguments: object) -> None:
        with torch.cuda.device(self._place):
            torch.cuda.mem_get_info()  # any runtime call binds the context to a new thread
            if code := getattr(self._library, function)(*arguments):
                name = ctypes.c_char_p(b"unknown")
                self._library.cuGetErrorName(code, ctypes.byref(name))
                raise OSError(f"{function} gave {code} ({(name.value or b'unknown').decode()})")


@contextmanager
def _reporting_memory() -> Iterator[None]:
    """A graph's memory is the driver's, whose lack of it torch raises as any other error."""
    try:
        yield
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise torch.OutOfMemoryError(str(error)) from error
        raise


class CudaDevice(Device):
    captures_graphs = True

    def __init__(self, place: torch.device) -> None:
        gpu = torch.cuda.get_device_properties(place)
        if torch.version.hip or (gpu.major, gpu.minor) < _OLDEST:
            raise StartupError(
                f"{place} ({gpu.name}) is no NVIDIA GPU of compute capability 8.0 or later; "
                "use another one, or the device cpu."
            )
        super().__init__(place, f"cuda {torch.version.cuda} {gpu.name}")
        self._lock = DeviceLock(str(gpu.uuid))  # the same under any CUDA_VISIBLE_DEVICES
        self._outside_bytes = CONTEXT_BYTES
        with self.loading():
            torch.cuda.set_device(place)
            self._driver = CudaDriver(place)
            self._copier = Copier(self._driver)
            self._capturing = torch.cuda.Stream(place)  # CUDA cannot record the default stream
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def synchronize(self) -> None:
        self._driver.synchronize()

    def record(self, timed: bool = False) -> Event:
        event = torch.cuda.Event(enable_timing=timed)
        event.record(torch.cuda.current_stream(self.place))
        return event

    def times_ns(self, events: Sequence[Event]) -> list[int]:
        now, timed = time.time_ns(), cast(Sequence[torch.cuda.Event], events)
        return [now - int(event.elapsed_time(timed[-1]) * 1e6) for event in timed]

    def upload(self, array: NDArray[Any], out: Tensor | None = None) -> Tensor:
        # torch pools pinned buffers, and hands one out again only once its copy has run.
        pinned = torch.from_numpy(array).pin_memory()
        if out is None:
            return pinned.to(self.place, non_blocking=True)
        return out.copy_(pinned, non_blocking=True)

    def download(self, tensor: Tensor) -> NDArray[Any]:
        return self.host_empty(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True).numpy()

    def capture_graph(self, run: Callable[[], object]) -> Callable[[], object]:
        run()  # Triton compiles and loads a kernel at its first launch
        # Graphs never run at once, and keep nothing between runs, so they share their scratch.
        graph, pool = torch.cuda.CUDAGraph(), next((other.pool() for other in self._graphs), None)
        # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache.
        with _reporting_memory(), torch.cuda.stream(self._capturing):
            graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL's watchdog goes on
            try:
                run()
            finally:
                graph.capture_end()
        self._graphs.add(graph)
        return graph.replay

    def close(self) -> None:
        self._copier.close()

    def pin(self, mapping: memoryview) -> Callable[[], None]:
        return self._copier.pin(mapping)

    def copy_in(self, copies: Sequence[Copy]) -> Event:
        return self._copier.copy_in(copies)

    def copy_out(self, copies: Sequence[Copy]) -> None:
        self._copier.copy_out(copies)

    def host_empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def memory(self) -> Memory:
        free, total = torch.cuda.mem_get_info(self.place)
        return Memory(total, free)

    def loading(self) -> AbstractContextManager[None]:
        return self._lock.shared()

    def measure(self, run: Callable[[], object]) -> MemoryUsage:
        """What `run` adds outside torch, such as kernels and NCCL's buffers, counts from now on."""
        with self._lock.exclusive():
            self.release()
            torch.cuda.reset_peak_memory_stats(self.place)
            free, held = self.memory().free_bytes, torch.cuda.memory_reserved(self.place)
            run()
            self.synchronize()
            peak = torch.cuda.max_memory_reserved(self.place)
            self.release()
            inside = torch.cuda.memory_reserved(self.place) - held
            self._outside_bytes += max(0, free - self.memory().free_bytes - inside)
        return MemoryUsage(held + self._outside_bytes, peak + self._outside_bytes)

    def offload(self, tensors: Iterable[Tensor]) -> Callable[[], None]:
        storages = (tensor.untyped_storage() for tensor in tensors if tensor.device == self.place)
        distinct = {storage.data_ptr(): storage for storage in storages}
        # Not pinned: torch would round each size up to a power of two, and keep it after the wake.
        parked = [(storage, storage.cpu()) for storage in distinct.values()]
        for storage, _ in parked:
            storage.resize_(0)
        self.release()

        def bring_back() -> None:
            try:
                for storage, saved in parked:
                    storage.resize_(saved.nbytes())
                    storage.copy_(saved)
            except torch.OutOfMemoryError:
                for storage, _ in parked:
                    storage.resize_(0)
                self.release()
                raise
            parked.clear()

        return bring_back

    def release(self) -> None:
        gc.collect()
        self.synchronize()
        with torch.cuda.device(self.place):
            torch.cuda.empty_cache()
        heap.trim()
