#!/usr/bin/env python3
"""Write the tables of docs/performance.md, and docs/allreduce.svg, from perf/results.

In the page, the text between `<!-- NAME.json -->` and `<!-- end -->` is made from that one file.
"""

import argparse
import difflib
import json
import math
import re
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
BLOCK = re.compile(r"<!-- ([\w-]+)\.json -->\n.*?<!-- end -->", re.DOTALL)

Record = dict[str, Any]  # The content of one file that perf/measure wrote.
Row = dict[str, Any]  # One element of a program's "results".


def number(value: float) -> str:
    """Three significant digits, or all those before the point."""
    return f"{value:,.0f}" if value >= 999.5 else f"{value:#.3g}".rstrip(".")


def size_text(size: int) -> str:
    for unit, scale in [("MiB", 1 << 20), ("KiB", 1 << 10)]:
        if size >= scale and size % scale == 0:
            return f"{size // scale} {unit}"
    return f"{size} B"


def scenario_text(scenario: str) -> str:
    if scenario.startswith("hosts"):
        return f"{scenario.removeprefix('hosts')} hosts"
    return f"{scenario[3:]} ranks, {'TCP' if scenario.startswith('tcp') else 'shared memory'}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def results(record: Record, run: str) -> list[Row]:
    """For a command that ran in one round."""
    (output,) = record["runs"][run]["rounds"]
    return list(output["results"])


def group_by(rows: Iterable[Row], key: str) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return groups


def provenance(record: Record) -> str:
    """The machine and the commit, and folded below them the versions and the commands."""
    machine = f"{record['cores']} {'virtual ' if record['virtual'] else ''}cores of {record['cpu']}"
    outputs = [output for run in record["runs"].values() for output in run["rounds"]]
    if hops := sorted({round(output["hop_ns"]) for output in outputs if "hop_ns" in output}):
        machine += f", with a hop of {hops[0]}{f' to {hops[-1]}' if hops[1:] else ''} ns"
    commits = f"Commit: {record['commit']}."
    if "baseline" in record:
        commits += f" Baseline: {record['baseline']}."
    versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items())
    commands = dict.fromkeys(run["command"] for run in record["runs"].values())
    warnings = [f"- {text}" for output in outputs for text in output.get("warnings", [])]
    summary = "Versions and commands" + (f"; warnings: {len(warnings)}" if warnings else "")
    return "\n".join(
        [
            f"From `{record['command']}` on {machine}. {commits}\n",
            f"<details><summary>{summary}</summary>\n",
            f"{versions or 'The versions were not recorded'}.\n",
            "```sh",
            *commands,
            "```",
            *warnings,
            "\n</details>",
        ]
    )


def lead_table(rows: list[Row]) -> str:
    """The yardstick's leads for allreduce, at each size."""
    sizes = list(group_by(rows, "bytes"))
    lines = []
    for scenario, cases in group_by(rows, "scenario").items():
        for suffix in ("", " mapped"):
            for version in ("tutti", "tutti baseline"):
                if (column := version + suffix) in cases[0]["lead"]:
                    leads = [case["lead"][column] for case in cases]
                    mean = f"**{statistics.geometric_mean(leads):.2f}**"
                    cells = [f"{lead:.2f}" for lead in leads]
                    lines.append([scenario_text(scenario), column, *cells, mean])
    return table(["lead", "", *map(size_text, sizes), "mean"], lines)


def other_cpu(record: Record) -> list[str]:
    return [lead_table(results(record, "allreduce"))]


def yardstick(record: Record) -> list[str]:
    rows = results(record, "allreduce")
    parts = [lead_table(rows)]
    for scenario, cases in group_by(rows, "scenario").items():
        columns = dict.fromkeys(c for case in cases for c in case["us"] if "baseline" not in c)
        lines = [
            [size_text(case["bytes"])]
            + [number(case["us"][c]) if c in case["us"] else "failed" for c in columns]
            for case in cases
        ]
        parts += [f"### {scenario_text(scenario)}", table(["µs", *columns], lines)]
    return parts


def collectives(record: Record) -> list[str]:
    def cell(leads: Callable[[str], float], columns: list[str]) -> str:
        return ", ".join(f"{leads(column):.2f}" for column in columns)

    parts = []
    for scenario, rows in group_by(results(record, "collectives"), "scenario").items():
        columns = [column for column in ("tutti", "tutti mapped") if column in rows[0]["lead"]]
        sizes = [size for size in group_by(rows, "bytes") if size > 0]
        lines = []
        for name, cases in group_by(rows, "collective").items():
            cells = [cell(case["lead"].__getitem__, columns) for case in cases]
            cells += [""] * (len(sizes) - len(cells))  # A barrier has no size.
            lines.append([name.replace("allreduce_out", "allreduce, out of place"), *cells])
        leads = {column: [row["lead"][column] for row in rows] for column in columns}
        means = {column: statistics.geometric_mean(leads[column]) for column in columns}
        lines.append(["**mean of all**", cell(means.__getitem__, columns), *[""] * len(sizes[1:])])
        parts.append(table([scenario_text(scenario), *map(size_text, sizes)], lines))
    return parts


def hosts(record: Record) -> list[str]:
    lines = [
        [
            f"{scenario_text(row['scenario'])}, {run}",
            size_text(row["bytes"]),
            number(row["link_limit_us"] / 1000),
            number(row["us"]["tutti"] / 1000),
            number(row["us"]["Gloo"] / 1000),
        ]
        for run in record["runs"]
        for row in results(record, run)
    ]
    return [table(["ms", "size", "limit of one link", "tutti", "Gloo"], lines)]


def algorithms(record: Record) -> list[str]:
    def cell(times: dict[str, float]) -> str:
        best = min((name for name in times if name != "tutti"), key=times.__getitem__)
        return f"{times['tutti'] / times[best]:.2f} (`{best}`)"

    lines = [
        [f"{scenario_text(scenario)}, {run}", *(cell(case["us"]) for case in cases)]
        for run in record["runs"]
        for scenario, cases in group_by(results(record, run), "scenario").items()
    ]
    sizes = group_by(results(record, "built-in costs"), "bytes")
    return [table(["`auto` ÷ best", *map(size_text, sizes)], lines)]


def ucx(record: Record) -> list[str]:
    lines = []
    for run in record["runs"]:
        by_size = group_by(results(record, run), "bytes")
        for library in ("tutti", "Open MPI"):
            best = [
                min(row["us"][library] for row in rows if library in row["us"])
                for rows in by_size.values()
            ]
            lines.append([f"{run}, {library}", *map(number, best)])
    return [table(["µs", *map(size_text, by_size)], lines)]


def with_and_without(record: Record) -> list[str]:
    """Compares each pair of perf programs whose names are "NAME: with" and "NAME: without"."""

    def rows(run: str) -> dict[int, list[Row]]:
        outputs = record["runs"][run]["rounds"]
        return group_by((row for output in outputs for row in output["results"]), "size")

    lines = []
    for name in [run.removesuffix(": with") for run in record["runs"] if run.endswith(": with")]:
        pair = rows(f"{name}: with"), rows(f"{name}: without")
        for index, size in enumerate(pair[0]):
            lines.append([name if index == 0 else "", size_text(size)])
            for place in ("out_of_place", "in_place"):
                on, off = (min(row[place]["time_us"] for row in side[size]) for side in pair)
                lines[-1] += [number(on), number(off), f"**{on / off:.2f}**"]
    header = ["µs", "size", "out of place: with", "without", "ratio"]
    return [table([*header, "in place: with", "without", "ratio"], lines)]


def memory(record: Record) -> list[str]:
    lines = [
        [
            str(output["ranks"]),
            size_text(output["results"][0]["size"]),
            f"{output['peak_memory_beyond_buffers'] / 2**20:.1f}",
        ]
        for run in record["runs"].values()
        for output in run["rounds"]
    ]
    return [table(["ranks", "size", "MiB beyond the buffers"], lines)]


def survival(record: Record) -> list[str]:
    outputs = record["runs"]["recovery"]["rounds"]
    times = [1000 * seconds for output in outputs for seconds in output["seconds"]]
    line = [str(outputs[0]["ranks"]), str(len(times))]
    line += [number(statistics.median(times)), number(max(times))]
    header = ["ranks", "kills", "recovery in ms: median", "worst"]
    return [*with_and_without(record), table(header, [line])]


def startup(record: Record) -> list[str]:
    lines = [
        [name, number(statistics.median(output["seconds"] for output in run["rounds"]))]
        for name, run in record["runs"].items()
    ]
    return [table(["job", "seconds"], lines)]


def python(record: Record) -> list[str]:
    rows = results(record, "libraries")
    lines = [[name, *(number(row["us"][name]) for row in rows)] for name in rows[0]["us"]]
    return [table(["µs", *(row["case"] for row in rows)], lines)]


def pytorch(record: Record) -> list[str]:
    lines = []
    for row in results(record, "backends"):
        gloo, tutti = row["us"]["gloo"], row["us"]["tutti"]
        lines.append([row["case"], number(gloo), number(tutti), number(gloo / tutti)])
    return [table(["µs", "Gloo", "tutti", "Gloo ÷ tutti"], lines)]


def fused(record: Record) -> list[str]:
    def cells(row: Row, *variants: str) -> list[str]:
        times = [number(row[f"{name}_us"]) for name in ("product", "collective", *variants)]
        return [row["shape"].replace("x", " × "), *times]

    header = ["m × k × n", "product", "collective", "apart"]
    local = [
        [*cells(row, "apart", "host", "direct"), f"{row['ratio']:.2f}"]
        for row in results(record, "shared memory")
    ]
    remote = [
        [run, *cells(row, "apart", "direct"), f"{row['hidden_percent']:.0f}%"]
        for run in record["runs"]
        if run.endswith("bit/s")
        for row in results(record, run)
    ]
    torch = [
        [
            row["case"].replace("x", " × "),
            *(number(row["us"][c]) for c in ("gloo", "tutti", "fused")),
        ]
        for row in results(record, "PyTorch")
    ]
    return [
        "### In shared memory",
        table([*header, "fused, `host`", "fused, `direct`", "`direct` ÷ apart"], local),
        "### Between hosts",
        table(["link", *header, "fused", "hidden"], remote),
        "### From PyTorch",
        table(
            [header[0], "`torch.matmul`, then Gloo", "`torch.matmul`, then tutti", "fused"], torch
        ),
    ]


SECTIONS: dict[str, Callable[[Record], list[str]]] = {
    "yardstick": yardstick,
    "baseline-emerald-rapids": other_cpu,
    "collectives": collectives,
    "hosts": hosts,
    "algorithms": algorithms,
    "ucx": ucx,
    "options": with_and_without,
    "memory": memory,
    "partials": with_and_without,
    "survival": survival,
    "startup": startup,
    "python": python,
    "pytorch": pytorch,
    "fused": fused,
}

# The SVG attributes of each library's line. Later lines are drawn on top.
STYLES = {
    "Gloo": 'stroke="#777777"',
    "MPICH": 'stroke="#8e6bb5"',
    "UCC": 'stroke="#e69f00"',
    "Open MPI": 'stroke="#009e73"',
    "Intel MPI": 'stroke="#0072b2"',
    "tutti mapped": 'stroke="#c1121f" stroke-dasharray="6 4"',
    "tutti": 'stroke="#c1121f" stroke-width="3.5"',
}


def svg_line(points: Iterable[tuple[float, float]], style: str) -> str:
    text = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{text}" fill="none" {style}/>'


def svg_text(x: float, y: float, text: str, anchor: str = "middle", angle: int = 0) -> str:
    place = f"translate({x:.1f} {y:.1f}) rotate({angle})"
    return f'<text transform="{place}" text-anchor="{anchor}">{text}</text>'


def plot(record: Record) -> str:
    """One panel for each scenario: speed over the best other library's, by size on a log scale."""
    left, top, bottom, panel, gap = 60, 70, 290, 200, 30

    def speed(row: Row, library: str) -> float:
        return float(row["lead"]["tutti"] * row["us"]["tutti"] / row["us"][library])

    rows = results(record, "allreduce")
    highest = math.ceil(
        max(speed(row, name) for row in rows for name in STYLES if name in row["us"])
    )
    unit = (bottom - top) / highest
    ticks = range(0, highest + 1, math.ceil(highest / 8))
    scenarios = group_by(rows, "scenario")
    width = left + max(len(scenarios), 4) * (panel + gap)

    shapes = [svg_text(22, (top + bottom) / 2, "speed (best other library = 1)", angle=-90)]
    shapes += [svg_text(left - 10, bottom - tick * unit + 4, str(tick), "end") for tick in ticks]
    for index, (name, style) in enumerate(reversed(STYLES.items())):
        x = left + index * 130
        shapes += [svg_line([(x, 20), (x + 28, 20)], style), svg_text(x + 34, 24, name, "start")]
    for index, (scenario, cases) in enumerate(scenarios.items()):
        start = left + index * (panel + gap)
        logs = [math.log(case["bytes"]) for case in cases]
        xs = [start + panel * (log - min(logs)) / (max(logs) - min(logs)) for log in logs]
        shapes.append(svg_text(start + panel / 2, top - 14, scenario_text(scenario)))
        for y in (bottom - tick * unit for tick in ticks):
            shapes.append(
                svg_line([(start, y), (start + panel, y)], 'stroke="#ddd" stroke-width="1"')
            )
        points = list(zip(xs, cases, strict=True))
        shapes += [
            svg_text(x + 4, bottom + 14, size_text(c["bytes"]), "end", -45) for x, c in points
        ]
        for name, style in STYLES.items():
            if line := [(x, bottom - speed(c, name) * unit) for x, c in points if name in c["us"]]:
                shapes.append(svg_line(line, style))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} 350" width="{width}"'
            ' height="350" font-family="sans-serif" font-size="13" stroke-width="1.8">',
            f'<rect width="{width}" height="350" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail if out of date")
    parser.add_argument("--results", type=Path, default=ROOT / "perf/results", metavar="FOLDER")
    parser.add_argument("--docs", type=Path, default=ROOT / "docs", metavar="FOLDER")
    args = parser.parse_args()

    page = args.docs / "performance.md"
    text = page.read_text("utf-8")
    if sorted(BLOCK.findall(text)) != sorted(SECTIONS):
        sys.exit(f"{page} must have one block for each of: {', '.join(SECTIONS)}")
    files = {name: args.results / f"{name}.json" for name in SECTIONS}
    records = {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}
    problems = [
        f"{files[name]} is missing: run perf/measure" for name in files if name not in records
    ]

    def block(match: re.Match[str]) -> str:
        name = match[1]
        parts = (
            [*SECTIONS[name](records[name]), provenance(records[name])] if name in records else []
        )
        return "\n\n".join([f"<!-- {name}.json -->", *parts, "<!-- end -->"])

    wanted = {page: BLOCK.sub(block, text)}
    if "yardstick" in records:
        wanted[args.docs / "allreduce.svg"] = plot(records["yardstick"])
    for file, content in wanted.items():
        if not args.check:
            file.write_text(content, "utf-8")
        elif (found := file.read_text("utf-8") if file.exists() else "") != content:
            print(
                *difflib.unified_diff(found.splitlines(), content.splitlines(), n=0, lineterm=""),
                sep="\n",
            )
            problems.append(f"{file} differs from what the JSON gives: run perf/figures.py")
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
