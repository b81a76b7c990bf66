"""A slot's tokens, as far as one rank knows them."""

import numpy as np
from numpy.typing import NDArray

from decoder_service.plan import NewSequence

ROTARY_AXES = 3


class SequenceState:
    """It lives from a slot's opening to its close. The slot's next sequence is another object."""

    def __init__(self, opening: NewSequence, max_length: int) -> None:
        self.prompt_length = opening.prompt_length
        self.length = len(opening.tokens)
        self._tokens = np.empty(max_length, np.int32)
        self._tokens[: self.length] = opening.tokens
        self.spans = opening.spans
        self.rotary = np.array(opening.rotary, np.int32).reshape(-1, ROTARY_AXES)
        self.rotary_shift = opening.rotary_shift

    @property
    def tokens(self) -> NDArray[np.int32]:
        return self._tokens[: self.length]

    @property
    def generated(self) -> NDArray[np.int32]:
        return self._tokens[self.prompt_length : self.length]

    def set_token(self, position: int, token: int) -> None:
        """Take note of a sampled token. The plan and the last stage may both bring it."""
        if position > self.length:
            raise ValueError(f"Token {position} came before token {self.length}.")
        if position == self.length:
            self._tokens[position] = token
            self.length += 1
