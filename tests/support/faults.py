"""What the fault tests do to a server, and what they check afterwards."""

import os
import secrets
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from msgspec.structs import replace

from splitserve import Client, Image, Message, Request, Sampling, join_replies
from tests.support import traps
from tests.support.servers import START_TIMEOUT_S, start, wait_for

TOKENS = 48


def question(*parts, earlier=(), **sampling):
    """A sampled request with penalties, so that a restart has all of that state to rebuild."""
    parts = tuple(Image(part) if isinstance(part, bytes) else part for part in parts)
    options = {"max_tokens": TOKENS, "ignore_eos": True, "logprobs": 2, "seed": 1}
    options |= {"temperature": 0.8, "frequency_penalty": 0.3, "repetition_penalty": 1.1}
    return Request(
        messages=(*earlier, Message("user", parts)),
        sampling=Sampling(**options | sampling),
        return_digests=True,
    )


def uncached(request):
    return replace(request, cache_salt=secrets.token_hex(8))


def bits(replies):
    """For each choice, all that must not depend on what happened to the server."""
    return [
        (it.token_ids, it.text, it.finish_reason, it.logprobs, it.prompt_logprobs, it.digests)
        for it in join_replies(replies)
    ]


def answer(client, request):
    return bits(client.generate(request, timeout=START_TIMEOUT_S))


class Stream:
    """A request that a thread reads, and cancels once it has `cancel_after` replies."""

    def __init__(self, client, request, cancel_after=None):
        self.replies = []
        thread = ThreadPoolExecutor(1)
        self._reading = thread.submit(self._read, client, request, cancel_after)
        thread.shutdown(wait=False)

    @property
    def ended(self):
        return self._reading.done()

    def answer(self):
        self._reading.result()
        return bits(self.replies)

    def _read(self, client, request, cancel_after):
        with closing(client.generate(request, timeout=START_TIMEOUT_S)) as replies:
            for reply in replies:
                self.replies.append(reply)
                if len(self.replies) == cancel_after:
                    return


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Subject:
    """A server with traps in it. It hands out only processes that descend from its own."""

    def __init__(self, service, client, folder, encoders):
        self.service, self.client = service, client
        self.temp = folder.parent  # its TMPDIR
        self._folder, self._encoders = folder, encoders

    def family(self):
        root = psutil.Process(self.service.pid)
        return [root, *root.children(recursive=True)]

    def process(self, pid):
        return next((it for it in self.family() if it.pid == pid and not is_gone(it)), None)

    def ranks(self):
        return [self.process(worker.pid) for worker in self.client.status().workers]

    def encoders(self):
        known = self.client.status().encoders
        return [self.process(encoder.pid) for encoder in known if encoder.state == "ready"]

    def segment(self):
        """The region's file. The first rank maps it."""
        maps = Path(f"/proc/{self.ranks()[0].pid}/maps").read_text()
        [path] = {word for word in maps.split() if word.startswith("/dev/shm/splitserve-region-")}
        return Path(path)

    def probe(self, path):
        return httpx.get(self.service.http_url + path, timeout=60, trust_env=False).status_code

    def arm(self, place, after=0):
        draft = self._folder / "draft"
        draft.write_text(f"{after} {secrets.token_hex(8)}")
        draft.rename(self._folder / place)

    def caught(self, place):
        """The process that has stopped at `place`."""
        [mark] = self.service.wait_until(lambda: list(self._folder.glob(f"{place}.*")))
        mark.unlink()
        process = self.process(int(mark.suffix[1:]))
        wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
        return process

    def settle(self):
        """Waits until every process is back, no request is open and both pools add up."""

        def settled():
            status = self.client.status()
            pools = (status.kv_cache, status.region)
            assert all(p.free + p.cached + p.held + p.quarantined == p.total for p in pools)
            return (
                status.state == "ready"
                and not (status.running or any(status.waiting.values()))
                and all(pool.free + pool.cached == pool.total > 0 for pool in pools)
                and all(self.ranks())
                and len(list(filter(None, self.encoders()))) == self._encoders
            )

        self.service.wait_until(settled)

    def release(self):
        """Undoes what a failed test may have left."""
        for trap in self._folder.iterdir():
            trap.unlink(missing_ok=True)
        with suppress(psutil.NoSuchProcess):
            for process in self.family():
                process.resume()


@contextmanager
def subject(model, *flags, encoders=0):
    """`serve` with that many encoders, or with none `decoder` alone."""
    # Not under `tmp_path`, which is too long for unix sockets.
    with tempfile.TemporaryDirectory(prefix="t", dir="/tmp") as temp:
        site, armed = Path(temp, "site"), Path(temp, "traps")
        site.mkdir()
        armed.mkdir()
        shutil.copy(traps.__file__, site / "sitecustomize.py")
        paths = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        env = {"PYTHONPATH": paths, "TMPDIR": temp, traps.FOLDER: armed}
        command = ("serve", f"--num-encoders={encoders}") if encoders else ("decoder",)
        with start(*command, model, "--grpc-port=0", "--http-port=0", *flags, env=env) as service:
            service.wait_until_listening()
            with Client(service.grpc_address) as client:
                running = Subject(service, client, armed, encoders)
                running.settle()
                yield running
