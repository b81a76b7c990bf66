"""The shared-memory region through which embedding rows pass from encoders to a decoder.

The decoder owns a `Region` and grants its blocks. Everyone else goes through a `Mapping`.
"""

from shared.region.mapping import (
    AttachError,
    BlocksBusyError,
    Mapping,
    RevokedError,
    RowWrite,
)
from shared.region.owner import Region, sweep
from shared.region.segment import Geometry, Grant

__all__ = [
    "AttachError",
    "BlocksBusyError",
    "Geometry",
    "Grant",
    "Mapping",
    "Region",
    "RevokedError",
    "RowWrite",
    "sweep",
]
