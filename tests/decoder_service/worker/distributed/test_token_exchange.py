"""The sampled-token exchange, between real ranks on a real gloo group."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from decoder_service.models.shard import Shard
from decoder_service.plan import Chunk, NewSequence, Plan, SamplerSpec
from decoder_service.worker.distributed.groups import Group, PendingReceive
from decoder_service.worker.distributed.rendezvous import Rendezvous
from decoder_service.worker.distributed.token_exchange import TokenExchange
from decoder_service.worker.distributed.transport import Transport
from decoder_service.worker.sampling.sampler import Sampler
from tests.support.ranks import Job, RankFailedError, generate, pages_of, prompt, ranks

TOKENS = "sampled tokens"
JOBS = [Job(prompt(1, 9), 6), Job(prompt(2, 2), 4)]


@pytest.fixture
def talk(monkeypatch):
    """All that happens on the groups for tokens, as (thread, what, ids)."""
    events = []

    def watch(kind, name):
        real = getattr(kind, name)

        def watched(self, *arguments):
            if self._what == TOKENS:
                ids = arguments[0].tolist() if arguments else None
                events.append((threading.current_thread().name, name, ids))
            return real(self, *arguments)

        monkeypatch.setattr(kind, name, watched)

    watch(Group, "send")
    watch(Group, "post_receive")
    watch(PendingReceive, "wait")
    return events


def ids_of(talk, what, tensor_rank=0):
    return [ids for name, kind, ids in talk if kind == what and name.endswith(str(tensor_rank))]


@pytest.fixture(scope="module")
def expected(tiny):
    with ranks(tiny, async_scheduling=False) as running:
        return [answer.tokens for answer in generate(running, JOBS)]


def first_step(step, slot, job, closes=()):
    length = len(job.tokens)
    opens = (NewSequence(slot, job.tokens, length, job.sampler),)
    return Plan(
        step, closes, opens=opens, chunks=(Chunk(slot, 0, length, True, None, pages_of(slot)),)
    )


def next_step(step, slot, job):
    """The step after `first_step`, planned before that has returned."""
    return Plan(step, chunks=(Chunk(slot, len(job.tokens), 1, True),))


@pytest.mark.parametrize(("pp", "tp"), [(2, 1), (3, 1), (2, 2)])
def test_each_receive_has_its_send(tiny, talk, expected, pp, tp):
    with ranks(tiny, pp=pp, tp=tp) as running:
        assert [answer.tokens for answer in generate(running, JOBS, chunk_size=4)] == expected
    for rank in range(tp):
        sent, posted = ids_of(talk, "send", rank), ids_of(talk, "post_receive", rank)
        assert list(map(len, sent)) == list(map(len, posted)) == [1, 1, 2, 2, 1, 1, 1, 1]
    assert {name[:7] for name, _, _ in talk} == {"stage 0", f"stage {pp - 1}"}


def test_the_last_stage_sends_each_token_that_it_draws(tiny, talk, expected):
    with ranks(tiny, pp=2) as running:
        generate(running, JOBS[:1])
    last_stage = [(kind, ids) for name, kind, ids in talk if name.startswith("stage 1")]
    assert last_stage == [("send", [token]) for token in expected[0]]


def test_two_steps_with_disjoint_requests_are_in_flight_at_once(tiny, expected, monkeypatch):
    second_has_begun = threading.Event()
    send_forward, step = Transport.send_forward, Sampler.launch

    def announce(self, tensors):
        if len(tensors["hidden"]) == len(JOBS[1].tokens):
            second_has_begun.set()
        send_forward(self, tensors)

    def hold(self, *arguments):
        assert second_has_begun.wait(60), "the first stage waited for tokens that it does not need"
        return step(self, *arguments)

    monkeypatch.setattr(Transport, "send_forward", announce)
    with ranks(tiny, pp=2) as running:
        monkeypatch.setattr(Sampler, "launch", hold)
        running.submit(first_step(0, 0, JOBS[0]))
        running.submit(first_step(1, 1, JOBS[1]))
        assert [running.result().samples[0].token for _ in JOBS] == [e[0] for e in expected]


@pytest.mark.parametrize(
    "flags", [{"pp": 1}, {"pp": 1, "tp": 2}, {"pp": 2, "async_scheduling": False}]
)
def test_neither_side_talks_with_one_stage_or_in_synchronous_mode(tiny, talk, expected, flags):
    with ranks(tiny, **flags) as running:
        assert [answer.tokens for answer in generate(running, JOBS)] == expected
    assert talk == []


def test_neither_side_talks_in_a_step_that_is_all_mid_prefill(tiny, talk, expected):
    opens = (NewSequence(0, JOBS[0].tokens, 9, SamplerSpec()),)
    with ranks(tiny, pp=2) as running:
        running.submit(Plan(0, opens=opens, chunks=(Chunk(0, 0, 5, False, None, pages_of(0)),)))
        assert running.result().samples == ()
        assert talk == []
        running.submit(Plan(1, chunks=(Chunk(0, 5, 4, True),)))
        running.result()
        assert ids_of(talk, "send") == [[expected[0][0]]]


def test_a_token_on_its_way_to_a_closed_slot_does_not_reach_the_slots_next_sequence(tiny, expected):
    old, new = Job(prompt(7, 2), 1), JOBS[1]
    with ranks(tiny, pp=2) as running:
        running.submit(first_step(0, 0, old))
        assert running.result().samples[0].token != expected[1][0]
        running.submit(first_step(1, 0, new, closes=(0,)))
        running.submit(next_step(2, 0, new))
        assert tuple(running.result().samples[0].token for _ in range(2)) == expected[1][:2]


def test_receives_that_no_plan_needs_do_not_pile_up(tiny, talk):
    with ranks(tiny, pp=2) as running:
        for step in range(8):
            running.submit(first_step(step, step, JOBS[1]))
            running.result()
        assert len(ids_of(talk, "post_receive")) - len(ids_of(talk, "wait")) == running.depth


@pytest.mark.parametrize("tokens", [[[4, 5]], [4, 5], []])
def test_rows_of_more_than_one_token_are_refused(tmp_path, tokens):
    with ThreadPoolExecutor(2) as pool:
        _, last = pool.map(
            lambda stage: Transport(Shard(stage, 2), Rendezvous(f"{tmp_path}/r"), 5), range(2)
        )
    with pytest.raises(ValueError, match="one token for each of 1 rows"):
        TokenExchange(last.tokens, 2, 3, None).send(first_step(0, 0, JOBS[0]), torch.tensor(tokens))


def test_a_chunk_of_more_than_one_sampled_token_is_refused(tiny):
    with ranks(tiny) as running:
        running.submit(first_step(0, 0, JOBS[0]))
        running.result()
        running.submit(Plan(1, chunks=(Chunk(0, 9, 2, True),)))
        with pytest.raises(RankFailedError, match="past the tokens that have been sampled"):
            running.result()


def test_a_send_that_is_left_out_gives_a_deadline_error_and_no_hang(tiny, monkeypatch):
    monkeypatch.setattr(TokenExchange, "send", lambda *_: None)
    with ranks(tiny, pp=2, step_timeout=2) as running:
        running.submit(first_step(0, 0, JOBS[1]))
        running.result()
        # Only to the first stage, or the last one's wait for activations might run out before.
        running.submit(next_step(1, 0, JOBS[1]), to=[0])
        report = running.reports[0].get(timeout=60)
    assert f"missed the deadline while it waited for {TOKENS}" in report.reason
