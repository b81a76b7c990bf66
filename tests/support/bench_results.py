"""Results of `splitserve bench`, made to order."""

from splitserve.settings import DEFAULT_MODEL
from splitserve.tools.bench.endpoint import ReportedUsage
from splitserve.tools.bench.results import Measurement, Results


def results_of(*figures, servers=("ours", "slow", "fast")):
    """Five rounds for each (server, metric, median), of which one is far off."""
    samples = [
        Measurement(number, server, metric, median * factor, ReportedUsage(1023, 1))
        for server, metric, median in figures
        for number, factor in enumerate([1, 0.9, 1.1, 50, 0.8])
    ]
    return Results(DEFAULT_MODEL, "machine", list(servers), samples=samples)
