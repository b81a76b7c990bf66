"""Compiles constraints in helper processes, since llguidance can crash, or run for minutes."""

import asyncio
import signal
import subprocess
import sys
from contextlib import suppress

from cachetools import LRUCache
from msgspec import json

from decoder_service.executor.processes import child_environment
from decoder_service.preprocess.constraints.answers import AnswerRules
from decoder_service.preprocess.constraints.helper import Compiled
from splitserve.protocol.errors import InvalidRequestError, UnavailableError
from splitserve.protocol.records import StructuredOutputs
from splitserve.settings import MIB

CPU_SECONDS = 3.0
MEMORY_BYTES = 224 * MIB
# Most constraints take a millisecond. They have a helper of their own, and wait for no costly one.
_QUICK_CPU_SECONDS = 0.2
_QUICK_MEMORY_BYTES = 64 * MIB
_QUICK_SOURCE_BYTES = 2**15
_COSTLY_GRAMMARS_KEPT = 8
_TOOL_SETS_KEPT, _LONGEST_KEPT = 64, 4 * _QUICK_SOURCE_BYTES
_ANSWER_TIMEOUT_S = 120.0  # for a helper that gets no CPU time

_CAUSES = {
    signal.SIGPROF: f"compiling it takes more than {CPU_SECONDS:g} s of CPU time; simplify it",
    signal.SIGABRT: f"compiling it takes more than {MEMORY_BYTES // MIB} MiB; simplify it",
    signal.SIGSEGV: "it nests too deeply, counting the definitions that `$ref` leads to",
}


class GrammarCompiler:
    """Its helpers start at first use."""

    def __init__(self) -> None:
        self._quick = _Helper(_QUICK_CPU_SECONDS, _QUICK_MEMORY_BYTES)
        self._patient = _Helper(CPU_SECONDS, MEMORY_BYTES)
        # An agent repeats its tools in every turn, and each takes 2 ms.
        self._tool_sets: LRUCache[bytes, Compiled] = LRUCache(_TOOL_SETS_KEPT)
        # A batch repeats its schema. None: it is known to be costly, and not yet compiled.
        self._costly: LRUCache[bytes, Compiled | None] = LRUCache(_COSTLY_GRAMMARS_KEPT)

    async def compile(
        self, constraint: StructuredOutputs | None, rules: AnswerRules | None = None
    ) -> Compiled:
        """A refusal is raised. Cancelling this ends the work on it.

        With `rules`, the grammar still lacks its `answers.opening`.
        """
        subjects = ["tools"] if rules and rules.tools else []
        subjects += [f"structured_outputs.{_field(constraint)}"] if constraint else []
        source = json.encode((constraint, rules))
        compiled = self._tool_sets.get(source) or self._costly.get(source)
        if compiled is None and len(source) <= _QUICK_SOURCE_BYTES:
            async with self._quick.turn:
                compiled = await self._compile_quickly(source)
            if compiled and rules and rules.tools and len(compiled.grammar) <= _LONGEST_KEPT:
                self._tool_sets[source] = compiled
        if compiled is None:
            async with self._patient.turn:
                compiled = self._costly.get(source) or await self._compile_costly(source)
        if compiled.refusal:
            subject = compiled.subject or " with ".join(subjects)
            raise InvalidRequestError(f"{subject} cannot be used: {compiled.refusal}.")
        return compiled

    async def close(self) -> None:
        await self._quick.stop()
        await self._patient.stop()

    async def _compile_quickly(self, source: bytes) -> Compiled | None:
        if source not in self._costly:
            with suppress(_HelperDiedError):
                return await self._quick.compile(source)
        return self._costly.setdefault(source, None)

    async def _compile_costly(self, source: bytes) -> Compiled:
        try:
            compiled = await self._patient.compile(source)
        except _HelperDiedError as death:
            if death.signal not in _CAUSES:
                raise UnavailableError("The grammar compiler was lost; try again.") from None
            compiled = Compiled(refusal=_CAUSES[signal.Signals(death.signal)])
        finally:
            await self._patient.stop()  # it would keep the memory
        self._costly[source] = compiled
        return compiled


class _HelperDiedError(Exception):
    def __init__(self, signal: int = 0) -> None:
        self.signal = signal


class _Helper:
    def __init__(self, cpu_seconds: float, memory_bytes: int) -> None:
        self.turn = asyncio.Lock()
        self._caps = str(cpu_seconds), str(memory_bytes)
        self._process: asyncio.subprocess.Process | None = None

    async def compile(self, source: bytes) -> Compiled:
        try:
            async with asyncio.timeout(_ANSWER_TIMEOUT_S):
                return await self._exchange(source)
        except BaseException as error:
            await self.stop()
            if isinstance(error, OSError):  # a timeout is one too
                raise _HelperDiedError from error
            raise

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()

    async def _exchange(self, source: bytes) -> Compiled:
        process = self._process = self._process or await asyncio.create_subprocess_exec(
            # -P, or a folder named `shared` where the user stands would be imported as ours.
            *(sys.executable, "-P", "-m", Compiled.__module__, *self._caps),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # Rust's last words may quote the caller's schema
            limit=MEMORY_BYTES,
            env=child_environment(),
            process_group=0,  # Ctrl-C is for the engine, which drains first
        )
        assert process.stdin and process.stdout
        process.stdin.write(source + b"\n")
        line = await process.stdout.readline()
        if not line.endswith(b"\n"):
            raise _HelperDiedError(-await process.wait())
        return json.decode(line, type=Compiled)


def _field(constraint: StructuredOutputs) -> str:
    fields = [f for f in constraint.__struct_fields__ if getattr(constraint, f) not in (None, ())]
    if len(fields) != 1:
        raise InvalidRequestError(
            "structured_outputs cannot be used: set exactly one of json_schema, regex and choice."
        )
    return fields[0]
