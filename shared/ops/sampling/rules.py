"""The options that name tokens, packed for the kernels. A request's choices share one copy."""

import ctypes
from typing import NamedTuple, Self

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
