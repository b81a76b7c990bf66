"""All that a run measured, in the form of its JSON file."""

import os
import platform
from pathlib import Path

import msgspec

from splitserve.tools.bench.endpoint import ReportedUsage
from splitserve.tools.bench.probes import HardwareLimits

TRANSFORMERS = "transformers"
"""The server name under which transformers' own import and load is recorded."""


class Measurement(msgspec.Struct, frozen=True):
    round: int
    server: str
    metric: str
    value: float
    work: ReportedUsage | None = None


class Failure(msgspec.Struct, frozen=True):
    round: int
    server: str
    workload: str
    message: str


class Results(msgspec.Struct):
    model: str
    machine: str
    servers: list[str]
    """The first is the one under test, and the others are its peers."""
    limits: list[HardwareLimits] = []
    samples: list[Measurement] = []
    failures: list[Failure] = []

    def of(self, server: str, metric: str) -> list[Measurement]:
        return [each for each in self.samples if (each.server, each.metric) == (server, metric)]

    def save(self, path: Path) -> None:
        """Replaces the file in one step, so that an interrupted run leaves a whole one."""
        draft = path.with_suffix(".part")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")
        draft.replace(path)


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        return f"{platform.machine()}, {os.cpu_count()} cores"
    lines = cpuinfo.read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {len(os.sched_getaffinity(0))} cores"
