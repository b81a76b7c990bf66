import pytest
from rich.console import Console

from splitserve.tools.bench.comparison import compare
from splitserve.tools.bench.plot import plot
from splitserve.tools.bench.report import report
from splitserve.tools.bench.results import Failure
from tests.support.bench_results import results_of


@pytest.mark.parametrize(
    ("metric", "ours", "slow", "fast", "ratio"),
    [("single", 60, 20, 50, 1.2), ("batch", 40, 20, 50, 0.8), ("new-photo", 10, 40, 15, 1.5)],
)
def test_a_lead_is_a_ratio_of_medians_against_the_better_peer(metric, ours, slow, fast, ratio):
    figures = ("ours", metric, ours), ("slow", metric, slow), ("fast", metric, fast)
    (row,) = compare(results_of(*figures))
    assert (row.against, row.ratio, row.caveat) == ("fast", pytest.approx(ratio), None)


def test_no_ratio_is_given_without_a_peer_and_failed_requests_are_a_caveat():
    assert compare(results_of(("ours", "single", 60)))[0].ratio is None
    results = results_of(("ours", "single", 60), ("slow", "single", 20))
    results.failures.append(Failure(1, "fast", "single", "HTTP 500"))
    assert compare(results)[0].caveat == "failed requests"


def test_names_stay_text_in_the_table_and_the_plot(tmp_path):
    name = r"[/bold]$\oops$"
    results = results_of((name, "single", 60), ("slow", "single", 50), servers=(name, "slow"))
    console = Console(width=200)
    with console.capture() as captured:
        console.print(report(results))
    assert all(text in captured.get() for text in (name, "60 (48 to 3,000)", "1.2x slow"))
    plot(results, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
