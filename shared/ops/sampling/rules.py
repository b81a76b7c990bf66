"""The options that name tokens, packed for the kernels. A request's choices share one copy."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

_HEAD = 3


class TokenRules(NamedTuple):
    """All are int32. Packed, they follow the lengths of the first, third and fourth.

    Bad words form a trie that reads an answer backwards from its end. Node 0 is the root, and edge
    `e` leads to node `e + 1`. An edge holds the next token back, or `~id` to forbid `id`. So a step
    costs what matches, and not what is listed.
    """

    bias_tokens: NDArray[np.int32]  # each at most once
    bias_values: NDArray[np.int32]  # the bits of float32
    end_tokens: NDArray[np.int32]  # forbidden until the answer has `min_tokens`
    edges: NDArray[np.int32]
    first_edges: NDArray[np.int32]  # node n has the edges from first_edges[n] to first_edges[n + 1]

    @classmethod
    def of(
        cls,
        bias: Sequence[tuple[int, float]],
        end_tokens: Sequence[int],
        bad_words: Iterable[Sequence[int]],
    ) -> Self:
        nodes: list[dict[int, Any]] = [{}]
        for word in filter(None, bad_words):
            node = nodes[0]
            for edge in (*word[-2::-1], ~word[-1]):
                node = node.setdefault(edge, {})
        edges: list[int] = []
        first_edges = [0]
        for node in nodes:  # breadth first: the list grows as it is read
            edges += node
            nodes += node.values()
            first_edges.append(len(edges))
        values = np.array([value for _, value in bias], np.float32).view(np.int32)
        parts = [token for token, _ in bias], values, end_tokens, edges, first_edges
        return cls(*(np.asarray(part, np.int32) for part in parts))

    def packed(self) -> NDArray[np.int32]:
        head = np.array([len(self.bias_tokens), len(self.end_tokens), len(self.edges)], np.int32)
        return np.concatenate([head, *self])

    @classmethod
    def at(cls, address: int) -> Self:
        """Views of packed rules in host memory."""

        def read(count: int) -> NDArray[np.int32]:
            return np.asarray((ctypes.c_int32 * count).from_address(address))

        biases, ends, edges = read(_HEAD).tolist()
        bounds = np.cumsum([_HEAD, biases, biases, ends, edges, edges + 2])
        return cls(*np.split(read(bounds[-1]), bounds[:-1])[1:])
