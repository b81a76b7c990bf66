"""Process groups: gloo for host tensors, NCCL between GPUs, and gloo for ranks that share one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions

from shared.device import Device


class TransportError(Exception):
    """A peer died or missed the deadline. The group cannot be used again."""


@contextmanager
def transport_errors(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        late = "timed out" in str(error).lower()
        cause = "missed the deadline" if late else "lost its peer"
        raise TransportError(f"{cause} while it waited for {what}") from error


class PendingReceive:
    """A receive that has been posted. Its deadline runs only once somebody waits."""

    def __init__(self, wait: Callable[[], object], what: str) -> None:
        self._wait, self._what = wait, what

    def wait(self) -> None:
        with transport_errors(self._what):
            self._wait()


class Group:
    """It carries one kind of tensor, which `what` names in errors."""

    def __init__(self, backend: Any, what: str, deadline: timedelta) -> None:
        self._backend, self._what, self._deadline = backend, what, deadline

    def send(self, tensor: Tensor, peer: int) -> None:
        with transport_errors(f"a rank to take {self._what}"):
            self._backend.send([tensor], peer, 0).wait(self._deadline)

    def post_receive(self, tensor: Tensor, peer: int) -> PendingReceive:
        with transport_errors(self._what):
            work = self._backend.recv([tensor], peer, 0)
        return PendingReceive(lambda: work.wait(self._deadline), self._what)

    def receive(self, tensor: Tensor, peer: int) -> None:
        self.post_receive(tensor, peer).wait()

    def all_gather(self, outputs: list[Tensor], tensor: Tensor) -> None:
        options = AllgatherOptions()
        options.timeout = self._deadline
        with transport_errors(self._what):
            self._backend.allgather([outputs], [tensor], options).wait()


class StagedGroup(Group):
    """gloo sends no CUDA tensor, so each passes through pinned memory, which torch pools."""

    def __init__(self, backend: Any, what: str, deadline: timedelta, device: Device) -> None:
        super().__init__(backend, what, deadline)
        self._device = device

    def send(self, tensor: Tensor, peer: int) -> None:
        super().send(self._staging(tensor).copy_(tensor), peer)

    def post_receive(self, tensor: Tensor, peer: int) -> PendingReceive:
        staging = self._staging(tensor)
        posted = super().post_receive(staging, peer)

        def wait() -> None:
            posted.wait()
            tensor.copy_(staging)

        return PendingReceive(wait, self._what)

    def all_gather(self, outputs: list[Tensor], tensor: Tensor) -> None:
        stagings = [self._staging(output) for output in outputs]
        super().all_gather(stagings, self._staging(tensor).copy_(tensor))
        for output, staging in zip(outputs, stagings, strict=True):
            output.copy_(staging)

    def _staging(self, like: Tensor) -> Tensor:
        return self._device.host_empty(like.shape, like.dtype)


class NcclGroup(Group):
    """A wait with no deadline only orders the GPU's work, and the host goes on.

    The deadline is kept by the backend's watchdog, which ends the process.
    """

    def send(self, tensor: Tensor, peer: int) -> None:
        with transport_errors(f"a rank to take {self._what}"):
            self._backend.send([tensor], peer, 0).wait()

    def post_receive(self, tensor: Tensor, peer: int) -> PendingReceive:
        with transport_errors(self._what):
            return PendingReceive(self._backend.recv([tensor], peer, 0).wait, self._what)
