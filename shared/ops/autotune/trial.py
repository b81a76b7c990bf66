"""What a caller of `autotune` describes."""

from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

from msgspec import Struct
from torch import Tensor

from shared.device import Device

PLAIN = "plain"


class Form(NamedTuple):
    """The plain form or a candidate, once it has computed on the seeded inputs."""

    outputs: Sequence[Tensor]  # compared bit for bit, before `run` is first called
    run: Callable[[], object]  # timed by the host's clock, so it should queue 100 µs or more


class Trial(Struct, frozen=True):
    """One choice. It is pickled to the child, and its `repr` is its key in the cache."""

    must_be_faster: ClassVar[bool] = True  # or else equal bits are enough to replace the plain form

    @property
    def subject(self) -> str:
        """What is being chosen for, as the log and the status say it."""
        raise NotImplementedError

    @property
    def candidates(self) -> tuple[str, ...]:
        """Their names, the most promising first. One name is one candidate in all trials."""
        raise NotImplementedError

    def prepare(self, device: Device) -> Callable[[str], Form]:
        """Make seeded inputs, and return the function that computes on them in the named form.

        A form must not pass by what another left behind, so clear any outputs that they share.
        """
        raise NotImplementedError
