"""Remembers the requests that kept crashing a worker, so that a retry does not do it again."""

import time
from collections import OrderedDict

import msgspec
from blake3 import blake3
from msgspec.structs import replace

from decoder_service.scheduler.sequence import Sequence

_MOST_KEPT = 256
_KEPT_S = 3600.0  # not for ever, since the true cause may have lain elsewhere


class CrashBlocklist:
    def __init__(self) -> None:
        self._until: OrderedDict[bytes, float] = OrderedDict()  # the soonest first

    def add(self, sequence: Sequence) -> None:
        self._until[_identity(sequence)] = time.monotonic() + _KEPT_S
        if len(self._until) > _MOST_KEPT:
            self._until.popitem(last=False)

    def __contains__(self, sequence: Sequence) -> bool:
        while self._until and next(iter(self._until.values())) < time.monotonic():
            self._until.popitem(last=False)
        return bool(self._until) and _identity(sequence) in self._until


def _identity(sequence: Sequence) -> bytes:
    """Without the seed, since a request that names none gets a new one each time."""
    sampler = replace(sequence.sampler, seed=0, choice=0, call=0, prompt_logprobs=None)
    facts = sequence.prompt, sequence.media, sequence.salt, sampler
    return blake3(msgspec.msgpack.encode(facts)).digest()
