from shared.telemetry.metrics import Metrics
from tests.support.telemetry import Scrape

MODEL = 'a "model"\\with\nodd characters'


def test_a_tally_reads_as_the_librarys_histogram_of_the_same_values():
    ours, theirs, buckets = Metrics(MODEL), Metrics(MODEL), (0.5, 1, 16384)
    tally = ours.tally("gap", "Gaps.", buckets)
    histogram = theirs.histogram("gap", "Gaps.", buckets=buckets)
    for value, times in ((0.25, 1), (1, 3), (1.5, 2), (1e6, 1)):
        tally.add(value, times)
        for _ in range(times):
            histogram.observe(value)
    first, second = (Scrape(each.render().decode()).families[-1] for each in (ours, theirs))
    assert first == second and first.name == "gap"


def test_every_series_names_the_model_and_readings_are_fresh():
    metrics, backlog = Metrics(MODEL), [1]
    metrics.counter("calls_total", "Calls.", "outcome").labels("OK").inc(2)
    metrics.histogram("wait_seconds", "Waits.").observe(0.5)
    metrics.reading("backlog", "Backlog.", lambda: len(backlog))
    metrics.reading("bytes_total", "Bytes.", lambda: {("region",): 7}, "transport")
    backlog.append(2)

    scrape = Scrape(metrics.render().decode())
    assert {sample.labels["model_name"] for sample in scrape.samples} == {MODEL}
    assert scrape("calls_total", outcome="OK") == 2
    assert [scrape("wait_seconds_bucket", le=le) for le in ("0.32", "0.64")] == [0, 1]
    assert (scrape("backlog"), scrape("bytes_total", transport="region")) == (2, 7)
    types = {family.name: family.type for family in scrape.families}
    assert (types["backlog"], types["bytes"]) == ("gauge", "counter")
