"""The device proves each fast path itself, beside the plain form that defines the bits.

Describe what is to be chosen as a `Trial`, in a module that a fresh process can import:

    class GraphTrial(Trial, frozen=True):
        dtype: str  # the fields are part of the cache's key

        subject = "steps"  # these two may be properties
        candidates = ("graph",)

        def prepare(self, device: Device) -> Callable[[str], Form]:
            model = ...  # seeded, and made once

            def form(name: str) -> Form:  # PLAIN first, and then each candidate
                step = model.step if name == PLAIN else device.capture_graph(model.step)
                step()
                return Form(outputs=[model.logits], run=step)

            return form

    (result,) = autotune(device, ops, [GraphTrial("bfloat16")], budget_s=30)
    use_graphs = result.kept != PLAIN

`prepare` and its forms run in a child process, since a CUDA fault ruins its context. A candidate
that gives other bits, raises, ends the child or hangs is dropped with a log line, and the rest go
on. Those with equal bits are timed, and the fastest form is kept, which may be the plain one.

Results are cached by device, library versions, source and trial, and a later call starts no child.
They can change speed and never a bit, so they are no part of the fingerprint.
"""

from shared.ops.autotune.trial import PLAIN, Form, Trial
from shared.ops.autotune.tuner import autotune

__all__ = ["PLAIN", "Form", "Trial", "autotune"]
