from shared.telemetry.metrics import Metrics
from tests.support.telemetry import Scrape

MODEL = 'a "model"\\with\nodd characters'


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
