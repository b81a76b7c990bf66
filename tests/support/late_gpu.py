"""The late device as a whole rank sees it: kernels, torch's operations and graphs are all queued.

Results are poisoned until the queue has run, and every wait is logged. So a step that reads too
early gets wrong tokens, and one that waits too early shows in the log.
"""

import threading
from functools import partial

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from decoder_service.worker.memory import model_memory
from shared.ops import load_ops
from shared.ops.native import NativeOps
from splitserve.protocol.records import AutotuneResult
from tests.support.late_device import LateDevice

_ALLOCATIONS = torch.ops.aten.empty.memory_format, torch.ops.aten.lift_fresh.default


class LateGpu(LateDevice):
    captures_graphs = True

    def __init__(self):
        super().__init__(queued_computing=True)
        self.log, self.step, self.replays = [], None, 0
        self.left_alone = threading.Event()  # no step is coming, so it gets to finish by itself
        self.queueing = False  # only in a launch; starting and waking may wait as they like
        self.ops = _LateOps(self)

    def compute(self, work):
        super().compute(work) if self.queueing else work()

    def run_until(self, event):
        queueing, self.queueing = self.queueing, False
        event.synchronize()
        self.queueing = queueing

    def wait(self, event, why):
        if not event.query():
            self.log.append(f"wait for {why}")
            self.run_until(event)

    def synchronize(self):
        self.wait(self.driver.computing.event(), "everything")

    def record(self, timed=False):
        self.compute(lambda: None)
        return _StepEvent(self, self.driver.computing.event(), self.step)

    def times_ns(self, events):
        return [0] * len(events)

    def upload(self, array, out=None):
        source = torch.from_numpy(array.copy())
        out = torch.from_numpy(np.full_like(array, -9)) if out is None else out
        self.compute(partial(out.copy_, source))
        return out

    def download(self, tensor):
        array = np.full(tensor.shape, -9, np.float32 if tensor.is_floating_point() else np.int32)
        self.compute(partial(torch.from_numpy(array).copy_, tensor))
        return array

    def capture_graph(self, run):
        run()
        program = self.ops.capture(run)

        def replay():
            self.replays += 1
            program()

        return replay

    def launching(self, launch, plan):
        self.step, self.queueing = plan.step, True
        try:
            with _QueuedTorch(self):
                return launch()
        finally:
            self.queueing = False


class _StepEvent:
    def __init__(self, device, event, step):
        self._device, self._event, self._step = device, event, step

    def query(self):
        if self._device.left_alone.is_set():
            self._device.run_until(self._event)
        return self._event.query()

    def synchronize(self):
        self._device.wait(self._event, self._step)


class _LateOps(NativeOps):
    def __init__(self, device):
        best = load_ops(torch.device("cpu"))
        super().__init__(best._library, best.name)
        self._late = device

    def _submit(self, calls, tensors):
        submit = partial(super()._submit, calls, tensors)
        submit() if self._local.recording else self._late.compute(submit)


class _QueuedTorch(TorchDispatchMode):
    """An operation that writes a tensor is queued. One that returns new values has to wait."""

    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        run = partial(operation, *arguments, **options or {})
        if not self._device.queueing or operation.is_view or operation in _ALLOCATIONS:
            return run()
        if operation._schema.is_mutable:
            self._device.compute(run)
            return (options or {}).get("out", arguments[0])
        self._device.wait(self._device.driver.computing.event(), operation)
        return run()


def trust_graphs(patch):
    """A trial's child would not have the test's device. test_autotune.py runs the real one."""
    kept = AutotuneResult(subject="steps", kept="graphs")
    patch.setattr(model_memory, "autotune", lambda *_: (kept,))
