"""What all hosts must have in common, so that their answers are those of one host."""

import asyncio
import subprocess
import sys
from typing import NamedTuple, Self

from blake3 import blake3
from msgspec import json

from decoder_service.background import in_background
from decoder_service.executor.processes import child_environment
from decoder_service.models.served import ServedModel
from decoder_service.models.shard import Split
from decoder_service.worker.messages import DeviceProbe, Failed
from shared.model.fingerprint import fingerprint
from splitserve.protocol.errors import StartupError
from splitserve.settings import DecoderSettings

_PROBE_TIMEOUT_S = 600.0
_SAME_FLAGS = "give every host the same"
_SAME_MODEL = "start it with the same model and --revision"
_ADVICE = {  # by fact, in the order in which a difference best names its cause
    "build": "install the same splitserve and libraries on every host",
    **dict.fromkeys(("--nnodes", "--pp", "--tp", "--pcp"), _SAME_FLAGS),
    **dict.fromkeys(("digest of weights", "digest of tokenizer.json"), _SAME_MODEL),
    **dict.fromkeys(("--dtype", "--quantization"), _SAME_FLAGS),
    "arithmetic": "use one kind of device, or one SPLITSERVE_KERNELS",
}


def ranks_of(settings: DecoderSettings, node_rank: int) -> range:
    """A host has whole stages, so only activations and tokens cross the network."""
    per_stage = settings.tp * settings.pcp
    return Split.evenly(settings.pp, settings.nnodes, node_rank, per_stage).shares[node_rank]


class HostIdentity(NamedTuple):
    facts: dict[str, str]
    shares_gpu: bool  # some of its ranks do, and then no host can use NCCL

    @classmethod
    async def of(cls, settings: DecoderSettings, model: ServedModel) -> Self:
        digest, probe = await asyncio.gather(
            in_background(model.checkpoint.digest), _probe_devices(settings)
        )
        facts = {
            "build": fingerprint(),
            "--nnodes": str(settings.nnodes),
            "--pp": str(settings.pp),
            "--tp": str(settings.tp),
            "--pcp": str(settings.pcp),
            "digest of weights": digest,
            "digest of tokenizer.json": blake3(model.files.get("tokenizer.json", b"")).hexdigest(),
            "--dtype": model.dtype,
            "--quantization": model.quantization or "none",
            "arithmetic": probe.build,
        }
        return cls(facts, probe.shares_gpu)

    def objection(self, facts: dict[str, str], updated: bool) -> str | None:
        """Why a follower cannot join. Once the weights are `updated`, it serves none of its own."""
        for name, advice in _ADVICE.items():
            ours, theirs = self.facts[name], facts.get(name)
            if theirs != ours and not (updated and advice == _SAME_MODEL):
                return f"Its {name} is {theirs!s:.80}, and that of host 0 is {ours}; {advice}."
        return None


async def _probe_devices(settings: DecoderSettings) -> DeviceProbe:
    """In a process of its own, so that this one holds neither torch nor a GPU's context."""
    ranks = len(ranks_of(settings, settings.node_rank))
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "decoder_service.worker.probe", settings.device, str(ranks)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        env=child_environment(),
        process_group=0,
    )
    try:
        output, _ = await asyncio.wait_for(process.communicate(), _PROBE_TIMEOUT_S)
    except TimeoutError:
        raise StartupError(
            f"The device did not open in {_PROBE_TIMEOUT_S:g} s; check its driver."
        ) from None
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        raise StartupError(f"Opening the device ended with status {process.returncode}; see above.")
    found: DeviceProbe | Failed = json.decode(output.splitlines()[-1], type=DeviceProbe | Failed)
    if isinstance(found, Failed):
        raise StartupError(found.reason)
    return found
