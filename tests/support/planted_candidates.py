"""A trial whose candidates each go wrong in one way, but for the one called "faster"."""

import os
import signal
import time

import torch

from shared.ops.autotune import PLAIN, Form, Trial

REASONS = {
    "other bits": "gave other bits than the plain form",
    "raises": "raised RuntimeError('planted')",
    "ends": "ended its process",
    "hangs": "gave no answer in",
}


class PlantedTrial(Trial, frozen=True):
    names: tuple[str, ...] = ("other bits", "ends", "faster")
    plain: str = "slower"  # the candidate that the plain form acts as
    subject = "a planted sum"

    @property
    def candidates(self):
        return self.names

    def prepare(self, device):
        terms = torch.tensor([-0.0, 1.0, torch.nan], device=device.place)

        def form(name):
            name = self.plain if name == PLAIN else name
            if name == "raises":
                raise RuntimeError("planted")
            if name == "ends":
                os.kill(os.getpid(), signal.SIGKILL)
            if name == "hangs":
                time.sleep(3600)
            # 0 equals -0, and NaN does not equal itself, but only the bits count.
            output = terms + 0.0 if name == "other bits" else terms
            return Form([output], lambda: time.sleep(0.1 if name == "slower" else 0))

        return form
