"""A run as text: a line for each measurement as it is taken, and a table at the end."""

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from splitserve.protocol.terminal import one_line
from splitserve.tools.bench.comparison import METRICS, Spread, compare, rounded
from splitserve.tools.bench.results import Failure, Measurement, Results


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
    rows = compare(results)
    servers = list(dict.fromkeys(name for row in rows for name in row.spreads))
    table = Table(box=box.MARKDOWN)
    for heading in ("Median (range)", *servers, "Result", "Caveat"):
        table.add_column(Text(heading), overflow="fold")
    for row in rows:
        figures = (str(row.spreads.get(name, "")) for name in servers)
        result = f"{rounded(row.ratio)}x {row.against}" if row.ratio else ""
        cells = (f"{row.metric.name}, {row.metric.unit}", *figures, result)
        table.add_row(*map(Text, cells), Text(row.caveat or "", style="red"))
    lines = [results.setting]
    if results.limits:
        read = Spread.of(each.read_bytes_per_s / 1e9 for each in results.limits)
        multiply = Spread.of(each.flop_per_s / 1e9 for each in results.limits)
        lines.append(f"Read bandwidth {read} GB/s, matrix rate {multiply} GFLOP/s")
    return Group(table, *map(Text, lines), *map(progress_line, results.failures))
