"""Bursts of mixed requests, some cancelled, with a process killed in every fourth burst."""

import random
import time
from collections import Counter

import pytest
from msgspec.structs import replace

from splitserve import StructuredOutputs
from tests.support.faults import Stream, answer, is_gone, question, subject, uncached
from tests.support.pictures import picture
from tests.support.servers import START_TIMEOUT_S, wait_for

# Pools so small that a burst preempts and evicts, and that they are full before growth is measured.
POOLS = ("--max-model-len=384", "--kv-cache-tokens=384", "--region-size=192KiB", "--dtype=float32")
FLAGS = ("--pp=2", *POOLS, f"--encoder-timeout={START_TIMEOUT_S}")  # pictures wait out a start
BURST = 6
BURSTS_PER_KILL = 4
MEMORY_NOISE = 8 * 2**20


def mixed_request(dice):
    sizes = [dice.choice([(96, 64), (160, 64)]) for _ in range(dice.choice([0, 1, 1, 2]))]
    pictures = [picture(dice.randrange(6), size) for size in sizes]
    options = dice.choice(
        [
            {"temperature": 0},
            {"top_p": 0.9, "top_k": 40},
            {"n": 2},
            {"prompt_logprobs": 1},
            {"structured_outputs": StructuredOutputs(regex="[a-z ]{400}")},
        ]
    )
    text = "Describe the picture. " * dice.randint(1, 4)
    seed, length = dice.randrange(100), dice.randint(12, 32)
    return question(*pictures, text, seed=seed, max_tokens=length, **options)


def burst(server, dice, known, victim=None):
    """Returns how many requests were cancelled. Any other must end with its known answer."""
    running = []
    for place, (request, expected) in enumerate(dice.choices(known, k=BURST)):
        # Hits as well as misses. A request that finds a pool full preempts those before it.
        salted = replace(request, cache_salt=str(dice.randrange(8)), priority=-place)
        cancel_after = dice.randint(1, 8) if dice.random() < 0.25 else None
        running.append((Stream(server.client, salted, cancel_after), expected, cancel_after))
    if victim is not None:
        replies = dice.randrange(BURST + 1)  # 0 meets the burst while its pictures are encoded
        wait_for(lambda: sum(len(it.replies) for it, *_ in running) >= replies, START_TIMEOUT_S)
        victim.kill()
    for stream, expected, cancel_after in running:
        whole = stream.answer()
        assert cancel_after or whole == expected
        for index in {reply.index for reply in stream.replies}:
            logprobs = [one for it in stream.replies if it.index == index for one in it.logprobs]
            assert tuple(logprobs) == expected[index][3][: len(logprobs)]
    return sum(cancel_after is not None for *_, cancel_after in running)


def footprint(server):
    """The count of processes, and of all their descriptors; the bytes of those that never die."""
    server.settle()
    family = server.family()
    launcher, engine = family[0], server.ranks()[0].parent()
    memory = launcher.memory_info().rss + engine.memory_info().rss
    return len(family), sum(process.num_fds() for process in family), memory


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("kills", "seconds_per_kill"),
    [pytest.param(3, 0, marks=pytest.mark.ci), pytest.param(20, 30, marks=pytest.mark.long)],
)
def test_no_answer_fails_or_changes_and_nothing_grows(tiny, kills, seconds_per_kill):
    dice, counts = random.Random(kills), Counter()
    with subject(tiny, *FLAGS, encoders=1) as server:
        requests = [mixed_request(dice) for _ in range(12 + kills)]
        known = [(request, answer(server.client, uncached(request))) for request in requests]
        assert len({repr(expected) for _, expected in known}) == len(known)

        began, footprints, targets = time.monotonic(), [], []
        for number in range(kills * BURSTS_PER_KILL):
            victim = None
            if number % BURSTS_PER_KILL == 0:
                targets = targets or dice.sample(range(3), 3)
                victim = (*server.encoders(), *server.ranks())[targets.pop()]
            counts["cancelled"] += burst(server, dice, known, victim)
            counts["requests"] += BURST
            if victim is not None:
                wait_for(lambda victim=victim: is_gone(victim))
            if (number + 1) % BURSTS_PER_KILL == 0:
                footprints.append(footprint(server))
            due = began + (number + 1) * seconds_per_kill / BURSTS_PER_KILL
            time.sleep(max(0, due - time.monotonic()))

        status, segment, family = server.client.status(), server.segment(), server.family()
        print(f"{time.monotonic() - began:.0f} s, {counts}, {status}, {footprints}")
        assert counts["cancelled"] and status.preemptions and status.restarts >= kills * 2 // 3
        processes, descriptors, memory = footprints[len(footprints) // 4]
        assert footprints[-1][0] == processes
        wait_for(lambda: footprint(server)[1] <= descriptors)
        assert footprints[-1][2] < memory + MEMORY_NOISE
        assert "Traceback" not in server.service.log()
    assert server.service.process.returncode == 0
    assert all(map(is_gone, family)) and not segment.exists()
