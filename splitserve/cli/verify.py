"""`splitserve verify`."""

from typing import TYPE_CHECKING, Annotated

import typer

from splitserve.cli.progress import Progress, note
from splitserve.cli.target import DEFAULT_SERVER, ApiKey, CaFile, Server, Target, Tls
from splitserve.protocol.errors import SplitserveError
from splitserve.protocol.records import Request
from splitserve.settings import check_address

if TYPE_CHECKING:
    from splitserve.tools.verify import Difference


def verify(
    against: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Compare with this server, in place of a crowd."),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="The tokens that each probe generates.")] = 32,
    crowd: Annotated[int, typer.Option(min=2, max=4096, help="The probes that run at once.")] = 16,
    server: Server = DEFAULT_SERVER,
    api_key: ApiKey = None,
    tls: Tls = False,
    ca_file: CaFile = None,
) -> None:
    """Check that a server gives the same bits alone and in a crowd, or as another server."""
    import asyncio

    from splitserve.tools.verify import probes

    target = Target(server, api_key, tls, ca_file)
    other = None
    if against is not None:
        check_address(against, "--against")
        other = Target(against, api_key, tls, ca_file)
    model = target.model_info()
    if other and other.model_info().fingerprint != model.fingerprint:
        note("The fingerprints differ (weights, dtype, build or hardware), so the bits may too.")
    with Progress("Running the probes"):
        found = asyncio.run(_compare(target, other, probes(model, steps), crowd))

    for name, difference in found.items():
        if difference:
            print(f"{name:12} first differs at step {difference.step}; cause: {difference.stage}")
        else:
            print(f"{name:12} the same for {steps} steps")
    where = "on both servers" if other else "alone and in a crowd"
    if differing := sum(map(bool, found.values())):
        raise SplitserveError(f"{differing} of {len(found)} probes are not the same {where}.")
    print(f"Exact: the same bits {where}.")


async def _compare(
    target: Target, other: Target | None, probes: dict[str, Request], crowd: int
) -> "dict[str, Difference | None]":
    from splitserve.tools.verify import earliest, run_alone, run_in_crowd

    async with target.async_client() as client:
        alone = await run_alone(client, probes)
        if other is None:
            again = await run_in_crowd(client, probes, crowd)
        else:
            async with other.async_client() as second:
                again = {name: [trace] for name, trace in (await run_alone(second, probes)).items()}
    return {name: earliest(alone[name], again[name]) for name in probes}
