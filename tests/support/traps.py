"""Stops a real server's processes at chosen places, so that a fault lands there and not by luck.

This file is the `sitecustomize` of the server's processes. A test arms a trap by writing a file,
and the first process to reach the place renames that file and stops itself. The test then kills
it, or lets it go on.
"""

import importlib.util
import os
import signal
import sys
from collections import Counter
from pathlib import Path

FOLDER = "TRAPS_FOLDER"

BEFORE_WRITE = "before-write"  # an encoder has computed a piece, and holds no lock yet
MID_WRITE = "mid-write"  # it holds the lock, has checked the grant, and has copied half
TORN_WRITE = "torn-write"  # it does not stop, but leaves the second half of a copy zeroed
MID_UPDATE = "mid-update"  # a rank is about to read from a checkpoint
TOWER_DROPPED = "tower-dropped"  # an encoder is about to read another
RANK_START = "rank-start"  # for as long as this is armed, every new rank exits
FATAL_SEED = 666  # a request with it kills each rank that it reaches
FATAL_SIZE = (77, 77)  # a picture of it kills each encoder that opens it

_passes = Counter()


def step_of(pid):
    """That rank is about to compute a step."""
    return f"step-{pid}"


def drafts_of(pid):
    """That rank is about to compute a step with drafts."""
    return f"drafts-{pid}"


def _sprung(place):
    trap = Path(os.environ[FOLDER], place)
    try:
        text = trap.read_text()  # the passes to let by, and a word that is this arming's own
        _passes[text] += 1
        if _passes[text] <= int(text.split()[0]):
            return False
        trap.rename(f"{trap}.{os.getpid()}")
    except FileNotFoundError:
        return False
    return True


def _stop_at(place):
    if _sprung(place):
        signal.raise_signal(signal.SIGSTOP)


def _trap_before(kind, name, place):
    """A change that stops in front of a method of one of the module's classes."""

    def change(module):
        method = getattr(getattr(module, kind), name)

        def trapped(*arguments, **options):
            _stop_at(place)
            return method(*arguments, **options)

        setattr(getattr(module, kind), name, trapped)

    return change


def _trap_copies(module):
    copy_out = module.CpuDevice.copy_out

    def trapped(device, copies):
        for block, rows in copies:
            half = len(rows) // 2
            copy_out(device, [(block[:half], rows[:half])])
            _stop_at(MID_WRITE)
            copy_out(device, [(block[half:], rows[half:] * (not _sprung(TORN_WRITE)))])

    module.CpuDevice.copy_out = trapped


def _trap_pictures(module):
    load = module.ImageFile.load

    def trapped(image):
        if image.size == FATAL_SIZE:
            signal.raise_signal(signal.SIGKILL)
        return load(image)

    module.ImageFile.load = trapped


def _trap_steps(module):
    launch = module.Rank.launch

    def trapped(rank, plan, collect):
        if any(opening.sampler.seed == FATAL_SEED for opening in plan.opens):
            signal.raise_signal(signal.SIGKILL)
        if plan.chunks:
            _stop_at(step_of(os.getpid()))
        if any(chunk.drafts for chunk in plan.chunks):
            _stop_at(drafts_of(os.getpid()))
        return launch(rank, plan, collect)

    module.Rank.launch = trapped


class _AfterImport:
    """Changes a module once the process has imported it, and so leaves its start as it is."""

    def __init__(self, changes):
        self._changes = changes

    def find_spec(self, name, path, target=None):
        if (change := self._changes.pop(name, None)) is None:
            return None
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), change(module))
        return spec


if __name__ == "sitecustomize":
    if "encoder" in sys.orig_argv:
        changes = {
            "shared.region.mapping": _trap_before("Mapping", "writing", BEFORE_WRITE),
            "encoder_service.model": _trap_before("EncoderModel", "wake", TOWER_DROPPED),
            "shared.device.cpu": _trap_copies,
            "PIL.ImageFile": _trap_pictures,
        }
        sys.meta_path.insert(0, _AfterImport(changes))
    elif "decoder_service.worker" in sys.orig_argv:
        if Path(os.environ[FOLDER], RANK_START).exists():
            os._exit(7)
        changes = {
            "decoder_service.worker.rank": _trap_steps,
            "shared.model.checkpoint": _trap_before("Checkpoint", "reading", MID_UPDATE),
        }
        sys.meta_path.insert(0, _AfterImport(changes))
