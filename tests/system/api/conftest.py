import shutil
import signal
import ssl
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from splitserve import Client
from tests.support.calls import make_certificate, wait_until_nothing_is_held
from tests.support.file_hosts import file_host
from tests.support.servers import serve, start

STRICT_FLAGS = """
    --served-model-name=first --served-model-name=org/second
    --api-key=other-secret --ignore-tools --log-level=debug --media-fetch-timeout=2
    --max-request-size=1MiB --max-queued-media-size=1MiB --max-queued-requests=8
    --max-media-items=3 --max-stop-strings=2 --max-schema-size=1KiB --max-unread-tokens=256
    --max-logprobs=100 --executor=inproc
"""


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.http_url, timeout=120, trust_env=False, verify=False) as http:
        yield http


@pytest.fixture
def client(server):
    with Client(server.grpc_address) as client:
        yield client


@pytest.fixture(scope="session")
def node_project():
    if shutil.which("node") is None:
        pytest.skip("Node is not installed")
    folder = Path(__file__).with_name("node")
    assert (folder / "node_modules").exists(), f"run `npm ci` in {folder}"
    return folder


@pytest.fixture(scope="session")
def granite():
    """A published model that calls tools, for the `ci` and `long` tiers."""
    with serve("ibm-granite/granite-4.0-350m", "--max-model-len=4096") as running:
        yield running


@pytest.fixture(scope="session")
def strict(tiny, tmp_path_factory):
    """An encoder and a decoder with keys, TLS, low limits and one allowed media host."""
    chain, private = make_certificate(tmp_path_factory.mktemp("tls"))
    key = "first-secret"
    both = (tiny, "--grpc-port=0", "--http-port=0", f"--api-key={key}", "--admin-key=admin-secret")
    both += (f"--ssl-certfile={chain}", f"--ssl-keyfile={private}")
    with file_host() as host, start("encoder", *both, "--max-image-pixels=1000000") as encoder:
        encoder.wait_until_listening()
        links = (f"--encoder={encoder.grpc_address}", f"--encoder-ca-file={chain}")
        allowed = f"--allowed-media-hosts={host.address}"
        with start("decoder", *both, *links, allowed, *STRICT_FLAGS.split()) as decoder:
            decoder.wait_until_listening()
            decoder.wait_until(decoder.is_ready)

            @contextmanager
            def long_encode():
                encoder.process.send_signal(signal.SIGSTOP)
                try:
                    yield
                finally:
                    encoder.process.send_signal(signal.SIGCONT)

            with (
                Client(decoder.grpc_address, api_key=key, ca_file=chain) as client,
                httpx.Client(
                    base_url=decoder.http_url,
                    headers={"authorization": f"Bearer {key}"},
                    verify=ssl.create_default_context(cafile=chain),
                    timeout=120,
                    trust_env=False,
                ) as http,
            ):
                yield SimpleNamespace(
                    decoder=decoder,
                    encoder=encoder,
                    client=client,
                    http=http,
                    host=host,
                    key=key,
                    ca_file=chain,
                    long_encode=long_encode,
                )
                wait_until_nothing_is_held(client)
