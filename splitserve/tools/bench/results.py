"""All that a run measured, in the form of its JSON file."""

import os
import platform
from pathlib import Path

import msgspec

from splitserve.tools.bench.endpoint import ReportedUsage
from splitserve.tools.bench.probes import HardwareLimits

TRANSFORMERS = "transformers"
"""The server name under which transformers' own import and load is recorded."""

_INSTRUCTIONS = (
    *("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16", "amx_int8"),
    *("asimddp", "i8mm", "bf16"),
)


class Measurement(msgspec.Struct, frozen=True):
    round: int
    server: str
    metric: str
    value: float
    work: ReportedUsage | None = None
    drafted: bool = False
    """Its server speculates, and the workload rewards that for the wrong reason."""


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
    instructions: list[str] = []
    kernels: str = ""
    """splitserve's backend on this machine, where it is known."""
    suite: str = "peers"
    """What the first server is compared with, which decides its targets."""

    @property
    def setting(self) -> str:
        kernels = f", {self.kernels} kernels" if self.kernels else ""
        return f"{self.model} on {self.machine}{kernels}"

    def of(self, server: str, metric: str) -> list[Measurement]:
        return [each for each in self.samples if (each.server, each.metric) == (server, metric)]

    def save(self, path: Path) -> None:
        """Replaces the file in one step, so that an interrupted run leaves a whole one."""
        draft = path.with_suffix(".part")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")
        draft.replace(path)


def describe_machine() -> str:
    if not (cpu := _first_cpu()):
        return f"{platform.machine()}, {os.cpu_count()} cores"
    name = cpu.get("model name", platform.machine())
    if "cpu family" in cpu:  # a hypervisor may give every generation the same name
        name += f" (family {cpu['cpu family']}, model {cpu['model']})"
    return f"{name}, {len(os.sched_getaffinity(0))} cores"


def cpu_instructions() -> list[str]:
    """Those that set the speed of a matrix product, by Linux's names."""
    cpu = _first_cpu()
    present = (cpu.get("flags") or cpu.get("Features", "")).split()
    return [name for name in _INSTRUCTIONS if name in present]


def _first_cpu() -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().partition("\n\n")[0].splitlines() if cpuinfo.exists() else []
    return {key.strip(): value.strip() for key, _, value in (each.partition(":") for each in lines)}
