"""Where ranks find each other, and on which addresses their process groups listen."""

import os
import socket
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from torch._C import _distributed_c10d as c10d

from decoder_service.worker.distributed.mesh import SocketMesh
from decoder_service.worker.messages import HostConfig
from splitserve.protocol.errors import StartupError

_DEADLINE = timedelta(minutes=10)
_CONNECT_TIMEOUT_S = 30.0
_LOOPBACK = "127.0.0.1"


class Rendezvous:
    """It makes bare groups: `init_process_group` keeps global state and binds to the host name."""

    def __init__(
        self, file: str, host: HostConfig | None = None, store_fd: int | None = None
    ) -> None:
        self._file, self._host, self._store_fd = file, host, store_fd

    def gloo(self, name: str, rank: int, size: int, across_hosts: bool) -> Any:
        address = self._host.address if self._host and across_hosts else _LOOPBACK
        gloo: Any = c10d.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=address, lazy_init=False)]
        options._threads = 1
        options._timeout = _DEADLINE
        return gloo(c10d.PrefixStore(name, self._store), rank, size, options)

    def mesh(self, name: str, rank: int, size: int, what: str, deadline: timedelta) -> SocketMesh:
        store, folder = c10d.PrefixStore(name, self._store), Path(self._file).parent
        return SocketMesh(store, folder, rank, size, what, deadline, _DEADLINE.total_seconds())

    def nccl(self, name: str, rank: int, size: int, deadline: timedelta) -> Any:
        if self._host is None:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        options = c10d.ProcessGroupNCCL.Options()
        # It also covers the greeting. In a step, the engine's own deadline comes first.
        options._timeout = max(deadline, _DEADLINE)
        return c10d.ProcessGroupNCCL(c10d.PrefixStore(name, self._store), rank, size, options)

    @cached_property
    def _store(self) -> c10d.Store:
        if self._host is None:
            store = c10d.FileStore(self._file, -1)
            store.set_timeout(_DEADLINE)
            return store
        _require_reachable(*self._host.store)
        # On a socket of its own making, a TCPStore would listen on every interface.
        return c10d.TCPStore(
            *self._host.store,
            is_master=self._store_fd is not None,
            timeout=_DEADLINE,
            wait_for_workers=False,
            master_listen_fd=self._store_fd,
        )


def _require_reachable(address: str, port: int) -> None:
    """The port listened before any rank started. Behind a firewall, torch would try for minutes."""
    try:
        socket.create_connection((address, port), _CONNECT_TIMEOUT_S).close()
    except OSError as error:
        raise StartupError(
            f"A worker cannot reach port {port} of host 0 at {address} ({error}); the hosts must "
            "reach each other on all TCP ports."
        ) from None
