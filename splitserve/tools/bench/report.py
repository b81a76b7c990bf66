"""A run as text: a line for each measurement as it is taken, and a table at the end."""

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from splitserve.protocol.terminal import one_line
from splitserve.tools.bench.results import Failure, Measurement, Results
from splitserve.tools.bench.shares import shares
from splitserve.tools.bench.targets import METRICS, Row, Spread, judge, rounded


def progress_line(event: Measurement | Failure) -> Text:
    if isinstance(event, Failure):
        line = f"round {event.round}, {event.workload}, {event.server}: {event.message}"
        return Text(one_line(line), style="red")
    line = f"round {event.round}, {event.metric}, {event.server}: "
    line += f"{rounded(event.value)} {METRICS[event.metric].unit}"
    if event.work:
        line += f" ({event.work.prompt_tokens} tokens in, {event.work.completion_tokens} out)"
    return Text(line)


def report(results: Results) -> Group:
    rows = judge(results)
    servers = list(dict.fromkeys(name for row in rows for name in row.spreads))
    table = Table(box=box.MARKDOWN)
    for heading in ("Median (range)", *servers, "Result", "Target", "Verdict"):
        table.add_column(Text(heading), overflow="fold")
    for row in rows:
        figures = (str(row.spreads.get(name, "")) for name in servers)
        cells = (f"{row.metric.name}, {row.metric.unit}", *figures, _result(row), _target(row))
        verdict = Text(row.verdict or "", style="green" if row.verdict == "met" else "red")
        table.add_row(*map(Text, cells), verdict)
    lines = [f"{results.model} on {results.machine}"]
    if results.limits:
        read = Spread.of(each.read_bytes_per_s / 1e9 for each in results.limits)
        multiply = Spread.of(each.flop_per_s / 1e9 for each in results.limits)
        lines.append(f"Read bandwidth {read} GB/s, matrix rate {multiply} GFLOP/s")
    lines += [f"{each.metric}: {each.fraction:.0%} of the {each.limit}" for each in shares(results)]
    return Group(table, *map(Text, lines), *map(progress_line, results.failures))


def _result(row: Row) -> str:
    if row.score is None:
        return ""
    return f"{rounded(row.score)}x {row.against}" if row.against else rounded(row.score)


def _target(row: Row) -> str:
    metric = row.metric
    if metric.lead:
        return f"{metric.lead:g}x better"
    if metric.ceiling:
        return f"at most {metric.ceiling:g}{'x' if metric.relative_to else ''}"
    return ""
