"""A rank's life, in a process or a thread: carry out each command, and report."""

import logging
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue

import torch

from decoder_service.worker.distributed.groups import TransportError
from decoder_service.worker.messages import (
    Command,
    Done,
    Failed,
    LoadWeights,
    MemoryState,
    RankConfig,
    Register,
    Registered,
    Report,
    SetProfiler,
    Step,
    Unregister,
)
from decoder_service.worker.rank import Rank
from decoder_service.worker.step import LaunchedStep
from splitserve.protocol.errors import StartupError

logger = logging.getLogger(__name__)

Commands = SimpleQueue[Command | None]

_POLL_S = 100e-6  # for the event of the only step that runs; a command ends the wait at once


def serve(config: RankConfig, commands: Commands, report: Callable[[Report], None]) -> None:
    """Return when the command None comes, or after reporting a failure."""
    torch.set_num_threads(1)  # the kernels have their own threads, and torch's would change bits
    try:
        with torch.inference_mode(), Rank(config) as rank:
            report(rank.ready())
            _answer(rank, commands, report)
    except StartupError as error:
        report(Failed(str(error)))
    except TransportError as error:  # the fault is another rank's, so a traceback says nothing
        report(Failed(f"The worker of {config.shard} {error}.", by_peer=True))
    except Exception as error:
        logger.exception("The worker of %s failed.", config.shard)
        report(Failed(f"The worker of {config.shard} failed: {error!r}."))


def _answer(rank: Rank, commands: Commands, report: Callable[[Report], None]) -> None:
    """Launch step n + 1 and only then collect step n, so that the device never waits for us.

    On the CPU a step is done when its launch returns, and so is reported at once.
    """
    running: LaunchedStep | None = None

    def collect() -> None:
        nonlocal running
        if running is not None:
            step, running = running, None
            report(Done(step.collect()))

    def next_command() -> Command | None:
        while running is not None and not running.event.query():
            try:
                return commands.get(timeout=_POLL_S)
            except Empty:
                continue
        collect()
        return commands.get()

    while (command := next_command()) is not None:
        if isinstance(command, Step):
            launched = rank.launch(command.plan, collect)
            collect()
            running = launched
        elif isinstance(command, Register):
            rank.options.add(command.options, partial(report, Registered(command.options.key)))
        elif isinstance(command, Unregister):
            rank.options.remove(command.key)
        elif isinstance(command, MemoryState):
            collect()
            report(rank.set_memory_state(command))
        elif isinstance(command, LoadWeights):
            collect()
            report(rank.load_weights(command))
        else:
            assert isinstance(command, SetProfiler)
            collect()
            report(rank.profile(command))
    collect()
