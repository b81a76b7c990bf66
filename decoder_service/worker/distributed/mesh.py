"""Gathers among a stage's ranks on the CPU, through a Unix socket between each two.

The calling thread moves the bytes itself. gloo hands each gather to two more threads, which wait
for a core when all are computing, and a stage gathers in every layer.
"""

import select
import socket
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from secrets import token_hex

import torch
from torch import Tensor
from torch._C._distributed_c10d import Store

from decoder_service.worker.distributed.groups import transport_errors


class SocketMesh:
    def __init__(
        self,
        store: Store,
        folder: Path,
        rank: int,
        size: int,
        what: str,
        deadline: timedelta,
        start_timeout_s: float,
    ) -> None:
        """The ranks meet in `folder`, which only their user may enter."""
        self._rank, self._what, self._deadline_ms = rank, what, 1000 * deadline.total_seconds()
        self._peers: dict[int, socket.socket] = {}  # by rank
        weakref.finalize(self, _close, self._peers)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.settimeout(start_timeout_s)
            listener.bind(str(folder / (name := token_hex(6))))
            listener.listen(size)
            store.set(str(rank), name)
            for earlier in range(rank):
                peer = self._peers[earlier] = socket.socket(socket.AF_UNIX)
                peer.connect(str(folder / store.get(str(earlier)).decode()))
                peer.sendall(rank.to_bytes(4, "little"))
            for _ in range(rank + 1, size):
                peer, _ = listener.accept()
                peer.settimeout(start_timeout_s)
                self._peers[int.from_bytes(peer.recv(4), "little")] = peer
        for peer in self._peers.values():
            peer.setblocking(False)

    def all_gather(self, outputs: list[Tensor], tensor: Tensor) -> None:
        """Like `Group.all_gather`. It sends and receives by turns, so no full buffer stalls it."""
        unsent = dict.fromkeys(self._peers.values(), _bytes_of(tensor))
        unread = {peer: _bytes_of(outputs[rank]) for rank, peer in self._peers.items()}
        with transport_errors(self._what):
            _advance(unsent, socket.socket.send)
            outputs[self._rank].copy_(tensor)
            while unsent or unread:
                waiting = select.poll()
                for peer in unsent.keys() | unread.keys():
                    events = select.POLLOUT * (peer in unsent) | select.POLLIN * (peer in unread)
                    waiting.register(peer, events)
                if not waiting.poll(self._deadline_ms):
                    raise TimeoutError("timed out")
                _advance(unsent, socket.socket.send)
                _advance(unread, socket.socket.recv_into)


def _advance(
    left: dict[socket.socket, memoryview], move: Callable[[socket.socket, memoryview], int]
) -> None:
    """Move as many of each peer's bytes as can go without waiting."""
    for peer, rest in list(left.items()):
        with suppress(BlockingIOError):
            if not (moved := move(peer, rest)):
                raise ConnectionResetError
            left[peer] = rest[moved:]
            if moved == len(rest):
                del left[peer]


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _close(peers: dict[int, socket.socket]) -> None:
    for peer in peers.values():
        peer.close()
