"""The one call with which a rank or an encoder has its GPU choose tiles."""

from shared.device import Device
from shared.ops.interface import Ops
from splitserve.protocol.records import AutotuneResult

BUDGET_S = 85.0  # of the two minutes that a first start may add; the rest is for graphs


def choose_tiles(device: Device, ops: Ops, *, decoding: bool) -> tuple[AutotuneResult, ...]:
    """Choose a tile for each product and attention that `ops` has run, and use it from now on.

    Call it after the largest step, but not inside `Device.measure`; before the KV cache takes the
    memory that the trials need; and before any graph is captured. With `decoding`, it also chooses
    for all smaller row counts. The CPU has no tiles to choose.
    """
    if device.place.type != "cuda":
        return ()
    from shared.ops.gpu.backend import TritonOps
    from shared.ops.gpu.trials import tune

    assert isinstance(ops, TritonOps)
    return tune(device, ops, decoding, BUDGET_S)
