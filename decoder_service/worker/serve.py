"""A rank's life, in a process or a thread: answer each command with one report."""

import logging
from collections.abc import Callable, Iterator

import torch

from decoder_service.worker.distributed.groups import TransportError
from decoder_service.worker.messages import (
    Command,
    Done,
    Failed,
    MemoryState,
    RankConfig,
    Report,
    SetProfiler,
    Step,
)
from decoder_service.worker.rank import Rank
from splitserve.protocol.errors import StartupError

logger = logging.getLogger(__name__)


def serve(
    config: RankConfig, commands: Iterator[Command], report: Callable[[Report], None]
) -> None:
    """Return when the commands end, or after reporting a failure."""
    torch.set_num_threads(1)  # the kernels have their own threads, and torch's would change bits
    try:
        with torch.inference_mode(), Rank(config) as rank:
            report(rank.ready())
            for command in commands:
                if isinstance(command, Step):
                    report(Done(rank.execute(command.plan)))
                elif isinstance(command, MemoryState):
                    report(rank.set_memory_state(command))
                else:
                    assert isinstance(command, SetProfiler)
                    report(rank.profile(command))
    except StartupError as error:
        report(Failed(str(error)))
    except TransportError as error:  # the fault is another rank's, so a traceback says nothing
        report(Failed(f"The worker of {config.shard} {error}.", by_peer=True))
    except Exception as error:
        logger.exception("The worker of %s failed.", config.shard)
        report(Failed(f"The worker of {config.shard} failed: {error!r}."))
