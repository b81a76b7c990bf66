import json

import pytest

from shared.ops import backends
from splitserve.tools.bench import probes
from tests.support.servers import splitserve


@pytest.mark.ci
def test_bench_measures_a_real_server_and_keeps_earlier_results(server, tiny, tmp_path):
    arguments = (
        *("bench", f"ours={server.http_url}", f"--pid=ours={server.pid}", f"--model={tiny}"),
        *("--workloads=single,new-photo,seen-photo", "--rounds=1", "--no-limits"),
        f"--output={tmp_path}",
    )
    done = splitserve(*arguments)
    assert done.returncode == 0, done.stderr
    written = (tmp_path / "results.json").read_text()
    samples = {sample["metric"]: sample for sample in json.loads(written)["samples"]}
    assert list(samples) == ["single", "new-photo", "memory", "seen-photo"]
    assert samples["single"]["work"]["completion_tokens"] == 128
    assert "seen-photo, s" in done.stdout
    assert (tmp_path / "plot.png").stat().st_size

    again = splitserve(*arguments)
    assert again.returncode == 1
    assert "earlier run" in again.stderr
    assert (tmp_path / "results.json").read_text() == written


@pytest.mark.long
def test_the_probes_run(tiny, tmp_path):
    limits = probes.machine_limits(timeout_s=300)
    assert min(limits.read_bytes_per_s, limits.flop_per_s) > 0
    assert limits.kernels in backends()
    assert probes.transformers_start_s(str(tiny), timeout_s=300) > 0
    with pytest.raises(probes.BenchError, match="transformers' load failed"):
        probes.transformers_start_s(str(tmp_path), timeout_s=300)
