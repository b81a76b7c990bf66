import pytest
from rich.console import Console

from splitserve.settings import DEFAULT_MODEL
from splitserve.tools.bench.endpoint import ReportedUsage
from splitserve.tools.bench.plot import plot
from splitserve.tools.bench.probes import HardwareLimits
from splitserve.tools.bench.report import report
from splitserve.tools.bench.results import Failure, Measurement, Results
from splitserve.tools.bench.shares import shares
from splitserve.tools.bench.targets import judge


def results_of(*figures, servers=("ours", "slow", "fast")):
    """Five rounds for each (server, metric, median), of which one is far off."""
    samples = [
        Measurement(number, server, metric, median * factor, ReportedUsage(1023, 1))
        for server, metric, median in figures
        for number, factor in enumerate([1, 0.9, 1.1, 50, 0.8])
    ]
    return Results(DEFAULT_MODEL, "machine", list(servers), samples=samples)


@pytest.mark.parametrize(
    ("metric", "ours", "slow", "fast", "score", "verdict"),
    [
        ("single", 60, 20, 50, 1.2, "met"),
        ("batch", 60, 20, 50, 1.2, "missed"),
        ("new-photo", 10, 40, 15, 1.5, "met"),
        ("new-photo", 10, 40, 13, 1.3, "missed"),
    ],
)
def test_a_lead_is_a_ratio_of_medians_against_the_better_peer(
    metric, ours, slow, fast, score, verdict
):
    figures = ("ours", metric, ours), ("slow", metric, slow), ("fast", metric, fast)
    (row,) = judge(results_of(*figures))
    assert (row.against, row.score, row.verdict) == ("fast", pytest.approx(score), verdict)


@pytest.mark.parametrize(("busy_s", "verdict"), [(49, "met"), (51, "missed")])
def test_a_short_stall_does_not_count_if_the_photos_starve(busy_s, verdict):
    stall, busy, _ = judge(
        results_of(
            ("ours", "stall", 0.1),
            ("slow", "stall", 18),
            ("ours", "photos-idle", 20),
            ("ours", "photos-busy", busy_s),
        )
    )
    assert stall.verdict == busy.verdict == verdict


@pytest.mark.parametrize(("start_s", "gib", "verdict"), [(14, 1.9, "met"), (16, 2.1, "missed")])
def test_the_median_start_and_the_peak_memory_have_ceilings(start_s, gib, verdict):
    figures = ("ours", "start", start_s), ("transformers", "start", 5), ("ours", "memory", gib / 50)
    assert [row.verdict for row in judge(results_of(*figures))] == [verdict, verdict]


def test_no_verdict_rests_on_a_missing_peer_or_on_failed_requests():
    assert judge(results_of(("ours", "single", 60)))[0].verdict is None
    results = results_of(("ours", "single", 60), ("slow", "single", 20))
    results.failures.append(Failure(1, "fast", "single", "HTTP 500"))
    assert judge(results)[0].verdict == "failed requests"


def test_shares_follow_from_the_model_and_the_limits():
    results = results_of(("ours", "single", 50), ("ours", "prefill", 200))
    results.limits.append(HardwareLimits(read_bytes_per_s=27e9, flop_per_s=100e9))
    # 269 MB a step; 212 MFLOP a token, and 35 more for attention at this length.
    assert [share.fraction for share in shares(results)] == pytest.approx([0.498, 0.495], abs=2e-3)
    results.model = "another"
    assert shares(results) == []


def test_names_stay_text_in_the_table_and_the_plot(tmp_path):
    name = r"[/bold]$\oops$"
    results = results_of((name, "single", 60), ("slow", "single", 50), servers=(name, "slow"))
    console = Console(width=200)
    with console.capture() as captured:
        console.print(report(results))
    assert all(text in captured.get() for text in (name, "60 (48 to 3,000)", "1.2x slow", "met"))
    plot(results, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
