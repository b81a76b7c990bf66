import pytest
import typer

from benchmarks import targets
from benchmarks.shares import shares
from splitserve.tools.bench.comparison import METRICS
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


def test_the_command_reads_every_run_and_fails_on_a_miss_or_a_gap(tmp_path, capsys):
    def save(suite, *figures):
        results = results_of(*figures)
        results.suite, results.kernels = suite, "avx2"
        (tmp_path / suite).mkdir(exist_ok=True)
        results.save(tmp_path / suite / "results.json")

    def ahead(suite):
        for metric, lead in targets.LEADS[suite].items():
            ours = 1.01 * lead if METRICS[metric].higher_is_better else 0.99 / lead
            yield from (("ours", metric, ours), ("fast", metric, 1))

    def fails_with(line):
        with pytest.raises(typer.Exit):
            targets.main(tmp_path)
        return line in capsys.readouterr().out.splitlines()

    own = {"photos-idle": 1, "photos-busy": 2, "start": 2, "memory": 0.01, "idle": 0.5}
    own = [("ours", *each) for each in own.items()]
    save("peers", *ahead("peers"), *own, ("transformers", "start", 1))
    save("int8", *ahead("int8"))
    save("prose", *ahead("prose"))
    assert fails_with("copy, single: not measured")
    save("copy", ("ours", "single", 95), ("fast", "single", 50))
    assert fails_with("copy, single: 1.9x fast, target at least 2: missed")
    save("copy", *ahead("copy"))
    targets.main(tmp_path)
    assert "on machine, avx2 kernels" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("instructions", "outcome"),
    [
        (["avx2"], "met"),
        (["avx2", "avx_vnni"], "missed"),
        (["avx512f", "avx512_vnni"], "missed"),
        (["avx512f", "avx512_vnni", "avx512_bf16"], "met"),
    ],
)
def test_int8_must_gain_most_on_a_photo_where_only_it_has_instructions(instructions, outcome):
    results = results_of(("ours", "new-photo", 10), ("slow", "new-photo", 15))
    results.suite, results.instructions = "int8", instructions
    assert outcomes(results) == {"new-photo": outcome}


def test_shares_follow_from_the_model_and_the_limits():
    results = results_of(("ours", "single", 50), ("ours", "prefill", 200))
    results.limits.append(HardwareLimits(read_bytes_per_s=27e9, flop_per_s=100e9))
    # 269 MB a step; 212 MFLOP a token, and 35 more for attention at this length.
    assert [share.fraction for share in shares(results)] == pytest.approx([0.498, 0.495], abs=2e-3)
    results.model = "another"
    assert shares(results) == []
