"""The services, started and owned by a Python program."""

import atexit
import logging
import os
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from difflib import get_close_matches
from functools import partial
from operator import length_hint
from typing import Any, get_origin

import msgspec

from splitserve.client import Client, bulk
from splitserve.client.connection import model_for_server
from splitserve.launcher.supervisor import Launcher
from splitserve.protocol.errors import StartupError
from splitserve.protocol.records import Request
from splitserve.settings import DEFAULT_MODEL, ServerSettings, flags_of

logger = logging.getLogger(__name__)

_FOR_LISTENING = {
    "host",
    "grpc_port",
    "http_port",
    "ssl_certfile",
    "ssl_keyfile",
    "allowed_origins",
}


class LLM(Client):
    """Starts the services, and is a `Client` of them. Only this user can reach their sockets.

    `flags` are those of `splitserve serve`, such as `pp=2`; a size is a number of bytes. The
    services end when it is closed or dropped, and when this process ends, however it does.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **flags: Any) -> None:
        settings = _settings(model, flags)
        if settings.node_rank:
            raise StartupError("An LLM is host 0; on the other hosts, run `splitserve serve`.")
        key = settings.admin_key or next(iter(settings.api_key), None)
        launcher = self._launcher = Launcher(settings, private=True)
        with ExitStack() as failed:
            failed.enter_context(launcher)
            launcher.wait_until_ready()
            failed.pop_all()
        launcher.on_error = partial(logger.error, "The services have ended. %s")
        atexit.register(launcher.close)
        weakref.finalize(self, launcher.stop)  # it must not wait: any thread may collect garbage
        self._connect = partial(Client, launcher.grpc_address, api_key=key)
        self._concurrency = 2 * settings.max_num_seqs  # a free slot never waits for a caller
        super().__init__(launcher.grpc_address, api_key=key)

    @property
    def address(self) -> str:
        """For an `AsyncClient`, or a `Client` in another process."""
        return self._launcher.grpc_address

    def generate_all(
        self, requests: Iterable[Request], *, progress: bool = True
    ) -> list[bulk.Outcome]:
        """For each request, in order: a whole reply for each of its choices, or its error."""
        from tqdm.auto import tqdm

        with tqdm(total=length_hint(requests) or None, unit="request", disable=not progress) as bar:
            return bulk.generate_all(self._connect(), requests, self._concurrency, bar.update)

    def close(self) -> None:
        """Stops the services, and waits until nothing of them is left."""
        super().close()
        self._launcher.close()
        atexit.unregister(self._launcher.close)


def _settings(model: str | os.PathLike[str], flags: dict[str, Any]) -> ServerSettings:
    known = {k: v for k, v in flags_of(ServerSettings).items() if k not in _FOR_LISTENING}
    # vLLM's names too. Those with `no-` are left out, since a keyword takes False.
    names = {name: name for name in known} | {
        other[2:].replace("-", "_"): name
        for name, (_, flag) in known.items()
        for other in (*flag.aliases, flag.opposite)
        if other and not other.startswith("--no-")
    }
    given: dict[str, Any] = {
        "model": model_for_server(model),  # an encoder may restart after this process has moved
        "served_model_name": (os.fspath(model),),
        "log_level": "warning",
    }
    for keyword, value in flags.items():
        if keyword in _FOR_LISTENING:
            raise StartupError(
                f"An LLM has private sockets; for {keyword}, run `splitserve serve`."
            )
        if keyword not in names:
            guesses = get_close_matches(keyword, names, n=1)
            hint = f"; did you mean {guesses[0]}?" if guesses else "."
            raise StartupError(f"There is no flag {keyword}{hint}")
        kind, flag = known[names[keyword]]
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        value = flag.synonyms.get(str(value), value)
        one_of_several = get_origin(kind) is tuple and isinstance(value, str)
        given[names[keyword]] = (value,) if one_of_several else value
    try:
        return msgspec.convert(given, ServerSettings)
    except msgspec.ValidationError as error:
        reason, _, place = str(error).rpartition(" - at `$.")
        raise StartupError(f"{place.rstrip('`')} is invalid: {reason}.") from None
