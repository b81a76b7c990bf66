"""Packs the options that name tokens, so that a rank has next to nothing left to do with them."""

from array import array
from collections.abc import Collection, Mapping, Sequence
from itertools import count

import numpy as np
from blake3 import blake3
from msgspec import msgpack
from numpy.typing import NDArray

from decoder_service.plan import TokenOptions
from decoder_service.preprocess.jobs import Job

_SLICE_WORDS, _SLICE_LEVELS = 1024, 64


class BadWords:
    """Token sequences that an answer must not contain, each as its path through the trie."""

    def __init__(self) -> None:
        self._paths, self._lengths = array("i"), array("i")

    def __bool__(self) -> bool:
        return bool(self._lengths)

    def add(self, tokens: Sequence[int]) -> None:
        if tokens:
            self._paths.extend([*tokens[-2::-1], ~tokens[-1]])
            self._lengths.append(len(tokens))

    def trie(self) -> Job[tuple[NDArray[np.int32], NDArray[np.int32]]]:
        """`edges` and `first_edges` of the kernels' `TokenRules`, built one level at a time."""
        paths, lengths = np.array(self._paths, np.int32), np.array(self._lengths, np.int64)
        starts, nodes = lengths.cumsum() - lengths, np.zeros_like(lengths)
        levels, node_count = [np.zeros(0, np.int64)], 1  # an edge is (its node << 32) | its label
        for depth in count():
            starts, nodes, lengths = (each[lengths > depth] for each in (starts, nodes, lengths))
            if not len(starts):
                break
            if len(starts) > _SLICE_WORDS or depth % _SLICE_LEVELS == _SLICE_LEVELS - 1:
                yield
            labels = paths[starts + depth].view(np.uint32)
            level, taken = np.unique(nodes << 32 | labels, return_inverse=True)
            levels.append(level)
            nodes, node_count = node_count + taken, node_count + len(level)
        edges = np.concatenate(levels)
        first_edges = np.searchsorted(edges >> 32, np.arange(node_count + 1))
        return edges.astype(np.int32), first_edges.astype(np.int32)


def token_mask(tokens: Collection[int], vocab_size: int) -> bytes:
    """In the form of a grammar's masks. Its size does not grow with what it forbids."""
    bits = np.zeros(-(-vocab_size // 32) * 32, np.bool_)
    bits[np.fromiter(tokens, np.intp, len(tokens))] = True
    return np.packbits(bits, bitorder="little").tobytes()


def pack_token_options(
    logit_bias: Mapping[int, float],
    end_tokens: Collection[int],
    bad_words: BadWords,
    grammar: str | None,
    slow_to_build: bool = False,
    allowed: bytes = b"",
) -> Job[TokenOptions | None]:
    """`end_tokens` are forbidden until an answer has `min_tokens`."""
    rules: tuple[bytes, ...] = ()
    if logit_bias or end_tokens or bad_words:
        lists = array("i", logit_bias), array("f", logit_bias.values()), array("i", end_tokens)
        trie = yield from bad_words.trie()
        rules = *(part.tobytes() for part in lists), *(part.tobytes() for part in trie)
    elif grammar is None and not allowed:
        return None
    key = blake3(msgpack.encode((rules, grammar, allowed))).digest(16)
    return TokenOptions(
        key=key, rules=rules, grammar=grammar, slow_to_build=slow_to_build, allowed=allowed
    )
