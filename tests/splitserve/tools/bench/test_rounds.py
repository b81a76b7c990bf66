import asyncio

import msgspec
import pytest

from decoder_service.telemetry.steps import StepMeter
from shared.telemetry.metrics import Metrics
from splitserve.tools.bench.arguments import parse_servers
from splitserve.tools.bench.comparison import compare
from splitserve.tools.bench.endpoint import BenchError, Endpoint, ReportedUsage
from splitserve.tools.bench.results import Results
from splitserve.tools.bench.rounds import BenchPlan, BenchRun
from splitserve.tools.bench.workloads import longest_gap_s, output_rate, together
from tests.splitserve.tools.bench.peer import running_peer


def run(folder, peers, workloads, rounds=1, on_progress=lambda _: None, **options):
    urls = [f"{name}={peer.url}/v1" for name, peer in zip("ab", peers, strict=False)]
    servers = parse_servers(urls, workloads, **options)
    results = Results("model", "machine", [server.name for server in servers])
    plan = BenchPlan(
        servers, "model", rounds, folder, timeout_s=60, limits=False, quiet_timeout_s=0
    )
    asyncio.run(BenchRun(plan, results, on_progress).execute())
    return results


def contents(peer):
    """Without the warm-up."""
    return [content for _, content, _ in peer.requests[1:]]


def test_servers_get_the_same_fresh_requests_and_take_turns_to_go_first(tmp_path):
    with running_peer() as a, running_peer() as b:
        run(tmp_path, [a, b], "single,prefill", rounds=2, only=["b=prefill"])
        assert contents(b) == contents(a)[1::2]
        assert a.requests[2][0] < b.requests[1][0] < b.requests[2][0] < a.requests[4][0]
        run(tmp_path, [a], "single,prefill")
        assert len({str(content) for content in contents(a)}) == len(contents(a)) == 7


def test_prompts_have_the_sizes_of_the_workloads(tmp_path):
    with running_peer() as peer:
        results = run(tmp_path, [peer], "batch,prefill")
    assert [each.work for each in results.samples] == [
        ReportedUsage(16 * 130, 16 * 128),
        ReportedUsage(1023, 1),
    ]


@pytest.mark.parametrize("workloads", ["seen-photo", "new-photo,seen-photo"])
def test_a_seen_photo_was_sent_once_before_behind_other_text(tmp_path, workloads):
    with running_peer() as peer:
        run(tmp_path, [peer], workloads, rounds=2)
    (text, photo), (new_text, same_photo), (_, next_photo), _ = contents(peer)
    assert photo == same_photo != next_photo
    assert text != new_text


def test_streams_that_freeze_for_photos_show_as_a_stall(tmp_path):
    with running_peer() as a, running_peer(photo_s=0.1) as b:
        results = run(tmp_path, [a, b], "stall")
    assert results.of("b", "stall")[0].value >= 0.09
    assert results.of("b", "photos-busy")[0].value >= 0.2  # not cut short by the opening chunk
    assert results.of("a", "photos-idle")
    assert not results.of("b", "photos-idle")


def test_only_gaps_that_overlap_the_photos_count():
    arrivals = [0, 9, 10, 12, 15, 30]
    assert longest_gap_s(arrivals, began=9.5, ended=13) == 3
    assert longest_gap_s(arrivals, began=8, ended=13) == 9
    assert longest_gap_s(arrivals, began=9.5, ended=16) == 15


@pytest.mark.parametrize("photo_tokens", [1000, 64])
def test_a_server_that_skips_tiles_gets_a_caveat(tmp_path, photo_tokens):
    with running_peer() as a, running_peer(photo_tokens=photo_tokens) as b:
        (row,) = compare(run(tmp_path, [a, b], "new-photo"))
    assert row.caveat == ("too few rounds" if photo_tokens == 1000 else "unequal work")


def our_metrics(accepted):
    metrics = Metrics("model")
    StepMeter(metrics)._accepted.inc(accepted)
    return metrics.render().decode()


@pytest.mark.parametrize(
    ("metrics", "caveat"),
    [
        (our_metrics(accepted=0), "too few rounds"),
        (our_metrics(accepted=90), "speculation was on"),
        ('vllm:spec_decode_num_accepted_tokens_total{model_name="a 0"} 9.0', "speculation was on"),
    ],
    ids=["none", "ours", "vLLM's"],
)
def test_drafts_void_the_rates_of_answers_that_ignore_their_end(tmp_path, metrics, caveat):
    with running_peer() as a, running_peer() as b:
        a.metrics = metrics
        rows = compare(run(tmp_path, [a, b], "single,batch,prefill"))
    assert [row.caveat for row in rows] == [caveat, caveat, "too few rounds"]


def test_an_answer_cut_short_is_a_failure_and_the_run_goes_on(tmp_path):
    with running_peer(most_tokens=20) as peer:
        results = run(tmp_path, [peer], "single,prefill")
    assert [each.metric for each in results.samples] == ["prefill"]
    assert "20 tokens came instead of 128" in results.failures[0].message


def test_without_ignore_eos_an_answer_may_end_early_and_only_its_tokens_count():
    async def ask(url):
        async with Endpoint(url, "model") as endpoint:
            return await together(endpoint, [[], []], 128, ignore_eos=False)

    with running_peer(most_tokens=3) as peer:
        replies = asyncio.run(ask(peer.url))
    assert [reply.text for reply in replies] == ["wordwordword"] * 2
    assert output_rate("batch", replies).work.completion_tokens == 6


def test_an_interrupted_run_keeps_its_rounds(tmp_path):
    def interrupt(sample):
        if sample.round == 2:
            raise KeyboardInterrupt

    with running_peer() as peer, pytest.raises(KeyboardInterrupt):
        run(tmp_path, [peer], "prefill", rounds=5, on_progress=interrupt)
    kept = msgspec.json.decode((tmp_path / "results.json").read_bytes(), type=Results)
    assert [sample.round for sample in kept.samples] == [1, 2]


def test_a_key_goes_to_its_server_alone(tmp_path):
    with running_peer() as a, running_peer() as b:
        run(tmp_path, [a, b], "prefill", key=["a=se=cret"])
    assert {key for *_, key in a.requests} == {"Bearer se=cret"}
    assert {key for *_, key in b.requests} == {None}
    assert "cret" not in (tmp_path / "results.json").read_text()


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([{"error": {"message": "out of memory"}}], "out of memory"),
        ([{"choices": [{"delta": {"content": "word"}}]}], "no `usage`"),
        (["word"], "not in OpenAI's format"),
    ],
)
def test_a_broken_stream_is_an_error_and_no_figure(events, message):
    async def ask(url):
        async with Endpoint(url, "model") as endpoint:
            await endpoint.complete([], 1)

    with running_peer() as peer, pytest.raises(BenchError, match=message):
        peer.events = events
        asyncio.run(ask(peer.url))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"urls": ["http://127.0.0.1"]}, "NAME=URL"),
        ({"urls": ["a=127.0.0.1:8000"]}, "no HTTP URL"),
        ({"urls": ["a=http://127.0.0.1:99999"]}, "no HTTP URL"),
        ({"urls": ["a=http://127.0.0.1", "a=http://127.0.0.1"]}, "twice"),
        ({"workloads": "single,photo"}, "unknown workload 'photo'"),
        ({"only": ["b=single"]}, "one of the servers: a"),
        ({"pid": ["a=me"]}, "must be a number"),
        ({"pid": ["a=7"], "launch": ["a=serve"]}, "give one"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(BenchError, match=message):
        parse_servers(**{"urls": ["a=http://127.0.0.1"], **arguments})
