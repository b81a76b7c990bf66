"""Faults that cost a pause: every answer has the bits that it has undisturbed."""

import pytest
from msgspec.structs import replace

from splitserve import InvalidRequestError, Message, StructuredOutputs, join_replies
from tests.support import traps
from tests.support.calls import open_requests
from tests.support.faults import TOKENS, Stream, answer, is_gone, question, subject, uncached
from tests.support.matrix import repetitive
from tests.support.pictures import picture
from tests.support.servers import wait_for
from tests.support.tool_models import tool

CAT = question(picture(1), "What is it?")
MIXED = (
    CAT,
    question("Tell me a story.", temperature=0, prompt_logprobs=1),
    question("Count them.", n=2, seed=2),
    question("Name it.", structured_outputs=StructuredOutputs(regex="[a-z ]{400}")),
)


def undisturbed(server, *requests):
    return [answer(server.client, uncached(request)) for request in requests]


def streams(server, *requests):
    return [Stream(server.client, uncached(request)) for request in requests]


def answers(running):
    return [stream.answer() for stream in running]


def catch_in_mid_stream(server, rank, start, steps=TOKENS // 2):
    """Starts streams, and returns them once the rank has stopped in the middle of one."""
    place = traps.step_of(server.ranks()[rank].pid)
    server.arm(place, after=steps)
    running = start()
    process = server.caught(place)
    wait_for(lambda: any(stream.replies for stream in running))
    assert not any(stream.ended for stream in running)
    return process, running


@pytest.mark.ci
def test_control_a_torn_write_changes_the_answer(victim):
    before = undisturbed(victim, CAT)
    assert undisturbed(victim, CAT) == before
    victim.arm(traps.TORN_WRITE, after=2)
    assert undisturbed(victim, CAT) != before


@pytest.mark.ci
def test_an_encoder_killed_in_mid_write_changes_nothing(victim):
    expected = undisturbed(victim, CAT)
    victim.arm(traps.MID_WRITE, after=2)
    running = streams(victim, CAT)
    victim.caught(traps.MID_WRITE).kill()
    assert answers(running) == expected


@pytest.mark.ci
def test_an_encoder_paused_with_the_lock_has_its_blocks_quarantined(victim):
    expected = undisturbed(victim, *MIXED)
    victim.arm(traps.MID_WRITE, after=2)
    running = streams(victim, *MIXED)
    encoder = victim.caught(traps.MID_WRITE)
    assert answers(running) == expected
    assert victim.client.status().region.quarantined > 0

    encoder.resume()
    victim.settle()
    assert encoder in victim.encoders()


@pytest.mark.ci
def test_a_paused_encoders_late_write_cannot_reach_the_blocks_next_owner(victim):
    client = victim.client
    victim.arm(traps.BEFORE_WRITE, after=2)
    running = streams(victim, CAT)
    encoder = victim.caught(traps.BEFORE_WRITE)
    assert answers(running) == undisturbed(victim, CAT)

    # One block each, so that these pictures take over the whole region. With prompt_logprobs the
    # prefix cache is not used, and the second answer reads the cached rows again.
    low = [
        replace(question(picture(seed)).messages[0].parts[0], detail="low") for seed in range(64)
    ]
    crowd = uncached(question(*low, max_tokens=1, prompt_logprobs=0))
    assert client.status().region.total == len(low)
    before = answer(client, crowd)
    encoder.resume()
    victim.settle()
    encoded = sum(encoder.region_bytes for encoder in client.status().encoders)
    assert answer(client, crowd) == before
    assert sum(encoder.region_bytes for encoder in client.status().encoders) == encoded


@pytest.mark.ci
@pytest.mark.parametrize("rank", [0, pytest.param(1, marks=pytest.mark.long)])
def test_a_rank_killed_with_drafts_in_flight_changes_nothing(victim, rank):
    requests = [*repetitive()["grammars"], *repetitive()["sampled"]]
    expected, place = undisturbed(victim, *requests), traps.drafts_of(victim.ranks()[rank].pid)
    victim.arm(place, after=2)
    running = streams(victim, *requests)
    victim.caught(place).kill()
    assert answers(running) == expected


@pytest.mark.ci
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_killed_in_mid_stream_changes_nothing(victim, rank):
    expected, restarts = undisturbed(victim, *MIXED), victim.client.status().restarts
    process, running = catch_in_mid_stream(victim, rank, lambda: streams(victim, *MIXED))
    process.kill()
    wait_for(lambda: victim.probe("/ready") == 503)
    assert victim.probe("/health") == 200
    latecomer = streams(victim, CAT)
    assert answers(running + latecomer) == [*expected, expected[0]]
    assert victim.client.status().restarts > restarts


@pytest.mark.ci
def test_a_rank_killed_in_mid_call_changes_nothing(victim):
    """The last stage, which holds the grammar."""
    tools = (tool("say", text={"type": "string", "pattern": "^[0-9]{60}$"}),)
    request = replace(question("Say it.", max_tokens=200), tools=tools, tool_choice="required")
    [expected] = join_replies(victim.client.generate(uncached(request)))
    assert expected.finish_reason == "tool_calls"

    process, [stream] = catch_in_mid_stream(victim, 1, lambda: streams(victim, request), steps=25)
    wait_for(lambda: any(reply.tool_calls for reply in stream.replies))
    assert not join_replies(stream.replies)[0].tool_calls[0].complete
    process.kill()
    stream.answer()
    assert join_replies(stream.replies) == [expected]


@pytest.mark.parametrize(
    "rank", [pytest.param(0, marks=pytest.mark.ci), pytest.param(1, marks=pytest.mark.long)]
)
def test_a_rank_killed_on_the_last_turn_of_a_long_chat_changes_nothing(victim, rank):
    """Earlier turns come from the prefix cache, and their rows have left the region."""
    client, history = victim.client, ()
    for turn in range(12):
        request = question(picture(100 + turn), "And this?", earlier=history, max_tokens=4)
        request = replace(request, cache_salt=f"chat {rank}")
        [(_, text, *_)] = answer(client, request)
        history = (*request.messages, Message("assistant", (text,)))
    last = replace(question("Sum it up.", earlier=history), cache_salt=request.cache_salt)
    expected = undisturbed(victim, last)  # its own copies of the rows evict the chat's

    process, running = catch_in_mid_stream(victim, rank, lambda: [Stream(client, last)])
    encoded = sum(encoder.region_bytes for encoder in client.status().encoders)
    process.kill()
    assert answers(running) == expected
    assert sum(encoder.region_bytes for encoder in client.status().encoders) > encoded


@pytest.mark.ci
def test_a_hung_rank_is_replaced_after_the_step_timeout(victim):
    expected = undisturbed(victim, *MIXED)
    process, running = catch_in_mid_stream(victim, 1, lambda: streams(victim, *MIXED))

    def ended_while_healthy():
        assert victim.probe("/health") == 200
        return all(stream.ended for stream in running)

    victim.service.wait_until(ended_while_healthy)
    assert answers(running) == expected
    assert not process.is_running()


@pytest.mark.ci
def test_a_rank_that_hangs_while_a_sleep_drains_is_ended_and_replaced_at_the_wake(tiny):
    with subject(tiny, "--step-timeout=8", "--drain-timeout=0.05") as server:
        expected = undisturbed(server, MIXED[1])
        process, running = catch_in_mid_stream(server, 0, lambda: streams(server, MIXED[1]))
        server.client.sleep(level=1)
        assert is_gone(process)
        server.client.wake()
        assert answers(running) == expected


@pytest.mark.ci
def test_a_request_that_keeps_killing_a_rank_is_failed_alone(tiny):
    texts = MIXED[1:]
    with subject(tiny) as server:
        expected = undisturbed(server, *texts)
        process, running = catch_in_mid_stream(server, 0, lambda: streams(server, *texts))
        request = question("Boom.", seed=traps.FATAL_SEED)
        fatal = Stream(server.client, request)
        wait_for(lambda: open_requests(server.client) == 5)
        process.resume()
        # Not a 5xx, which clients would send again by themselves.
        with pytest.raises(InvalidRequestError, match="crashed"):
            fatal.answer()
        assert answers(running) == expected
        server.settle()

        restarts = server.client.status().restarts
        with pytest.raises(InvalidRequestError, match="crashed"):
            answer(server.client, request)
        assert server.client.status().restarts == restarts


@pytest.mark.long
def test_a_picture_that_keeps_killing_the_only_encoder_is_failed_alone(tiny):
    with subject(tiny, encoders=1) as server:
        expected = undisturbed(server, *MIXED)
        fatal, *running = streams(server, question(picture(2, traps.FATAL_SIZE)), *MIXED)
        with pytest.raises(InvalidRequestError, match=r"media item 1 .* died or hung"):
            fatal.answer()
        assert answers(running) == expected
        server.settle()


@pytest.mark.long
@pytest.mark.parametrize("within_stages", ["--tp=2", "--pcp=2"])
def test_each_rank_of_a_pipeline_with_divided_stages_can_be_killed(tiny, within_stages):
    with subject(tiny, "--pp=2", within_stages, encoders=1) as server:
        expected = undisturbed(server, *MIXED)
        for rank in range(4):
            process, running = catch_in_mid_stream(server, rank, lambda: streams(server, *MIXED))
            process.kill()
            assert answers(running) == expected
            server.settle()
