"""What a host's ranks would compute with: `python -m decoder_service.worker.probe DEVICE N`."""

import logging
import sys
from contextlib import closing

from msgspec import json

from decoder_service.worker.messages import DeviceProbe, Failed
from decoder_service.worker.rank import build_of
from shared.device import open_device, resolve
from shared.ops import load_ops
from splitserve.protocol.errors import StartupError


def probe(name: str, ranks: int) -> DeviceProbe:
    places, builds = {resolve(name, rank) for rank in range(ranks)}, set()
    for place in places:
        with closing(open_device(place)) as device:
            builds.add(build_of(device, load_ops(place)))
    shares_gpu = len(places) < ranks and any(place.type != "cpu" for place in places)
    return DeviceProbe(", ".join(sorted(builds)), shares_gpu)


def main(name: str, ranks: str) -> None:
    logging.disable()  # the ranks will say it all again
    found: DeviceProbe | Failed
    try:
        found = probe(name, int(ranks))
    except (StartupError, ValueError) as error:  # the second for a bad value in the environment
        found = Failed(str(error))
    print(json.encode(found).decode())


if __name__ == "__main__":
    main(*sys.argv[1:])
