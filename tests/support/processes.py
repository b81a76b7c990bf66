"""The processes and files of a running server."""

import contextlib
from pathlib import Path

import psutil


def family(server):
    return psutil.Process(server.pid).children(recursive=True)


def with_role(server, role):
    found = []
    for process in psutil.Process(server.pid).children():
        with contextlib.suppress(psutil.Error):
            found += [process] if role in process.cmdline() else []
    return found


def segments_of(process):
    held = set()
    for fd in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            held.add((fd.stat().st_dev, fd.stat().st_ino))
    found = []
    for path in Path("/dev/shm").glob("splitserve-*"):
        with contextlib.suppress(OSError):
            found += [path] if (path.stat().st_dev, path.stat().st_ino) in held else []
    return found


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Traces:
    """What a running server has made, and must take with it."""

    def __init__(self, server, temp_folder):
        self.processes = family(server)
        self.files = segments_of(*with_role(server, "decoder"))
        assert len(self.files) == 1
        self.files += temp_folder.glob("splitserve-*")
        assert len(self.files) > 1

    def left(self):
        return [p for p in self.processes if not is_gone(p)] + [f for f in self.files if f.exists()]
