"""What a rank's host knows of the sequence in a slot. Its tokens are on the device."""

import numpy as np

from decoder_service.plan import NewSequence

ROTARY_AXES = 3


class SequenceState:
    def __init__(self, new: NewSequence) -> None:
        self.prompt_length = new.prompt_length
        self.length = len(new.tokens)  # on the device, once all that has been launched has run
        self.pages = 0  # in its row of the page table
        self.units: dict[int, int] = {}  # by sliding cache, the first that it has no pages for
        self.spans = new.spans
        self.rotary = np.array(new.rotary, np.int32).reshape(-1, ROTARY_AXES)
        self.rotary_shift = new.rotary_shift
