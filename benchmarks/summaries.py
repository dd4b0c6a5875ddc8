"""Hold the output of each benchmark against its targets, as rows of the one table."""

import re

from benchmarks.figures import row


def rows(output):
    return [line for line in output.splitlines() if line.startswith("| ")]


def scale(output):
    heading, _, *table = (line.strip("| ").split(" | ") for line in rows(output))
    steps = [dict(zip(heading, cells, strict=True)) for cells in table]

    def numbers(step, column):
        [cell] = (cell for title, cell in step.items() if title.startswith(column))
        return [float(number.replace(",", "")) for number in re.findall(r"\d[\d,.]*", cell)]

    first, last = steps[0], steps[-1]
    [cpu], (_, peak), (_, lag, _) = (numbers(last, column) for column in ("CPU", "RSS", "lag"))
    yield row(
        f"{last['machines']} machines",
        f"{cpu:.0f}% of a core, {peak:,.0f} MB at its peak, lag {lag:,.0f} ms",
        "10,000 on one core, under 1 GB, lag under 250 ms at p99",
        numbers(last, "machines")[0] >= 10_000 and cpu < 100 and peak < 1000 and lag < 250,
    )
    count, cpu, memory, calls = (
        numbers(last, column)[0] / numbers(first, column)[0]
        for column in ("machines", "CPU", "RSS", "cloud calls")
    )
    yield row(
        f"From {first['machines']} to {last['machines']} machines",
        f"{cpu:.0f} times the CPU, {memory:.1f} times the memory, {calls:.0f} times the calls",
        "no faster than the count",
        max(cpu, memory, calls) <= count,
    )


def status(output):
    line = r"^(status(?: --\w+)?) +([\d.]+) s of CPU at (\S+)"
    for command, seconds, size in re.findall(line, output, re.MULTILINE):
        what = f"`{command}` of {size} machines"
        yield row(what, f"{seconds} s of CPU", "under 1 s", float(seconds) < 1)


def past(output):
    if found := re.findall(r"^ *([\d.]+) s, .* lines +why ", output, re.MULTILINE):
        seconds = sorted(map(float, found))
        result = f"{seconds[0]:.2f} to {seconds[-1]:.2f} s, by the question"
        yield row("`why` over a million events", result, "under 1 s", seconds[-1] < 1)
