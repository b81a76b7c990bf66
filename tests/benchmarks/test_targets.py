import pytest
import typer

from benchmarks import targets
from benchmarks.shares import shares
from splitserve.tools.bench.probes import HardwareLimits
from splitserve.tools.bench.results import Failure
from tests.support.bench_results import results_of


def outcomes(results):
    return {name: verdict.outcome for name, verdict in targets.judge(results).items()}


@pytest.mark.parametrize(
    ("metric", "ours", "peer", "outcome"),
    [
        ("single", 65, 50, "met"),
        ("batch", 65, 50, "missed"),
        ("new-photo", 10, 15, "met"),
        ("new-photo", 10, 13, "missed"),
    ],
)
def test_each_workload_has_its_own_lead_to_reach(metric, ours, peer, outcome):
    assert outcomes(results_of(("ours", metric, ours), ("fast", metric, peer))) == {metric: outcome}


@pytest.mark.parametrize(("busy_s", "outcome"), [(49, "met"), (51, "missed")])
def test_a_short_stall_does_not_count_if_the_photos_starve(busy_s, outcome):
    results = results_of(
        ("ours", "stall", 0.1),
        ("slow", "stall", 18),
        ("ours", "photos-idle", 20),
        ("ours", "photos-busy", busy_s),
    )
    assert outcomes(results) == {"stall": outcome, "photos-busy": outcome}


@pytest.mark.parametrize(("start_s", "gib", "outcome"), [(14, 1.9, "met"), (16, 2.1, "missed")])
def test_the_median_start_and_the_peak_memory_have_ceilings(start_s, gib, outcome):
    figures = ("ours", "start", start_s), ("transformers", "start", 5), ("ours", "memory", gib / 50)
    assert outcomes(results_of(*figures)) == {"start": outcome, "memory": outcome}


def test_no_verdict_rests_on_a_missing_peer_or_on_failed_requests():
    assert outcomes(results_of(("ours", "single", 60))) == {}
    results = results_of(("ours", "single", 60), ("slow", "single", 20))
    results.failures.append(Failure(1, "fast", "single", "HTTP 500"))
    assert outcomes(results) == {"single": "failed requests"}


def test_the_command_reads_a_runs_file_and_fails_on_a_miss(tmp_path, capsys):
    path = tmp_path / "results.json"
    results_of(("ours", "single", 65), ("fast", "single", 50)).save(path)
    targets.main(path)
    assert capsys.readouterr().out == "single: 1.3x fast, target at least 1.25: met\n"
    results_of(("ours", "single", 60), ("fast", "single", 50)).save(path)
    with pytest.raises(typer.Exit):
        targets.main(path)


def test_shares_follow_from_the_model_and_the_limits():
    results = results_of(("ours", "single", 50), ("ours", "prefill", 200))
    results.limits.append(HardwareLimits(read_bytes_per_s=27e9, flop_per_s=100e9))
    # 269 MB a step; 212 MFLOP a token, and 35 more for attention at this length.
    assert [share.fraction for share in shares(results)] == pytest.approx([0.498, 0.495], abs=2e-3)
    results.model = "another"
    assert shares(results) == []
