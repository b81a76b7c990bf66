"""`splitserve sleep`, `wake` and `update-weights`."""

from typing import Annotated, cast

import typer

from splitserve.cli.progress import Progress
from splitserve.cli.target import DEFAULT_SERVER, AdminKey, ApiKey, CaFile, Server, Target, Tls
from splitserve.protocol.records import WakeTag


def sleep(
    level: Annotated[
        int, typer.Option(min=1, max=2, help="1 keeps the weights in host memory; 2 drops them.")
    ] = 1,
    server: Server = DEFAULT_SERVER,
    admin_key: AdminKey = None,
    api_key: ApiKey = None,
    tls: Tls = False,
    ca_file: CaFile = None,
) -> None:
    """Make a server give up its devices' memory until `wake`."""
    target = Target(server, admin_key or api_key, tls, ca_file)
    with target.client() as client, Progress("Going to sleep"):
        status = client.sleep(level)
    print(status.state)


def wake(
    tags: Annotated[
        list[str] | None,
        typer.Option("--tag", metavar="T", help="Bring back only weights or kv_cache. Repeats."),
    ] = None,
    server: Server = DEFAULT_SERVER,
    admin_key: AdminKey = None,
    api_key: ApiKey = None,
    tls: Tls = False,
    ca_file: CaFile = None,
) -> None:
    """Make a sleeping server ready again."""
    target = Target(server, admin_key or api_key, tls, ca_file)
    with target.client() as client, Progress("Waking"):
        status = client.wake(cast(list[WakeTag], tags or []))  # the server names a wrong one
    print(status.state)


def update_weights(
    model: Annotated[str, typer.Argument(help="A folder on the server's host, or a hub name.")],
    revision: Annotated[
        str | None, typer.Option(help="The model's branch, tag or commit on the hub.")
    ] = None,
    server: Server = DEFAULT_SERVER,
    admin_key: AdminKey = None,
    api_key: ApiKey = None,
    tls: Tls = False,
    ca_file: CaFile = None,
) -> None:
    """Make a server serve other weights of the same shapes, and print their digest."""
    target = Target(server, admin_key or api_key, tls, ca_file)
    with target.client() as client, Progress("Updating the weights"):
        info = client.update_weights(model, revision=revision)
    print(info.checkpoint_digest)
