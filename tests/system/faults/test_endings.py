"""Faults that end a server: callers are told, and nothing is left behind."""

import os

import pytest

from splitserve import UnavailableError
from tests.support import traps
from tests.support.faults import Stream, answer, is_gone, question, subject
from tests.support.pictures import picture
from tests.support.servers import START_TIMEOUT_S, start, wait_for


def stalled_stream(server):
    """A stream that has begun, and the stopped rank that keeps it from ending."""
    place = traps.step_of(server.ranks()[0].pid)
    server.arm(place, after=8)
    stream = Stream(server.client, question("Tell me a story."))
    rank = server.caught(place)
    wait_for(lambda: stream.replies)
    return stream, rank


@pytest.mark.ci
def test_a_crash_loop_ends_the_streams_and_exits_with_1(tiny):
    with subject(tiny) as server:
        segment = server.segment()
        stream, rank = stalled_stream(server)
        server.arm(traps.RANK_START)
        rank.kill()
        with pytest.raises(UnavailableError):
            stream.answer()
        assert server.service.process.wait(START_TIMEOUT_S) == 1
        last_line = server.service.log().splitlines()[-1]
        assert (
            last_line.startswith("error: The workers failed 10 starts") and "status 7" in last_line
        )
        assert not segment.exists()


@pytest.mark.ci
def test_the_engines_death_ends_its_streams_and_its_ranks(tiny):
    with subject(tiny, "--pp=2") as server:
        ranks, segment = server.ranks(), server.segment()
        stream, _ = stalled_stream(server)  # one rank is stopped, and the other waits for it
        server.service.process.kill()
        with pytest.raises(UnavailableError):
            stream.answer()
        wait_for(lambda: all(map(is_gone, ranks)))
        segment.unlink(missing_ok=True)


@pytest.mark.long
def test_a_drain_that_cannot_finish_ends_at_its_timeout(tiny):
    with subject(tiny, "--drain-timeout=2", "--step-timeout=3600") as server:
        segment = server.segment()
        stream, rank = stalled_stream(server)
        server.service.process.terminate()
        with pytest.raises(UnavailableError):
            stream.answer()
        assert server.service.process.wait(60) == 0
        assert is_gone(rank) and not segment.exists()


@pytest.mark.ci
def test_the_next_start_reclaims_the_segment_of_a_server_killed_whole(tiny):
    with subject(tiny, "--executor=inproc", encoders=1) as server:
        answer(server.client, question(picture(1), max_tokens=1))
        segment, family = server.segment(), server.family()
        # Held open, as by an encoder that survived, so that unlinking alone would free nothing.
        with segment.open("rb") as held:
            for process in family:  # none gets to clean up after another
                process.suspend()
            # Asked now, since a start by another test may be the first to find the owner dead.
            assert segment.exists() and os.fstat(held.fileno()).st_blocks > 0
            for process in reversed(family):
                process.kill()
            wait_for(lambda: all(map(is_gone, family)))

            with start("decoder", tiny, "--grpc-port=0", "--http-port=0") as successor:
                successor.wait_until(lambda: not segment.exists())
            assert os.fstat(held.fileno()).st_blocks == 0
