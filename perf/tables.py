"""The tables of each section of docs/performance.md."""

import statistics
from collections.abc import Callable

from records import Record, Row, group_by, number, results, scenario_text, size_text, table


def lead_table(rows: list[Row]) -> str:
    """The yardstick's leads for allreduce, at each size."""
    sizes = list(group_by(rows, "bytes"))
    lines = []
    for scenario, cases in group_by(rows, "scenario").items():
        for suffix in ("", " mapped", " 1 thread"):
            for version in ("tutti", "tutti baseline"):
                if (column := version + suffix) in cases[0]["lead"]:
                    leads = [case["lead"][column] for case in cases]
                    mean = f"**{statistics.geometric_mean(leads):.2f}**"
                    cells = [f"{lead:.2f}" for lead in leads]
                    lines.append([scenario_text(scenario), column, *cells, mean])
    return table(["lead", "", *map(size_text, sizes), "mean"], lines)


def allreduce_leads(record: Record) -> list[str]:
    return [lead_table(results(record, "allreduce"))]


def leads_and_times(rows: list[Row]) -> list[str]:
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


def yardstick(record: Record) -> list[str]:
    return leads_and_times(results(record, "allreduce"))


def cores(record: Record) -> list[str]:
    runs = [results(record, run) for run in record["runs"]]
    parts = [part for rows in runs if rows for part in leads_and_times(rows)]
    if several := results(record, "several cores a rank"):
        lines = [
            [scenario_text(scenario)]
            + [f"{case['us']['tutti 1 thread'] / case['us']['tutti']:.2f}" for case in cases]
            for scenario, cases in group_by(several, "scenario").items()
        ]
        header = ["1 thread ÷ default", *map(size_text, group_by(several, "bytes"))]
        parts += ["### The gain from threads", table(header, lines)]
    return parts


def far(record: Record) -> list[str]:
    rows = results(record, "allreduce")
    return ([lead_table(rows)] if rows else []) + collectives(record)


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


def delay(record: Record) -> list[str]:
    rows = [(run, row) for run in record["runs"] for row in results(record, run)]
    columns = list(rows[0][1]["us"])
    largest = max(row["bytes"] for _, row in rows)
    shares, times = [], []
    for run, row in rows:
        name = f"{run}, {scenario_text(row['scenario'])}"
        times.append(
            [name, size_text(row["bytes"]), *(number(row["us"][c] / 1e3) for c in columns)]
        )
        if row["bytes"] == largest:
            rates = [number(rate / 1e6) for rate in row["stream_bytes_per_second"].values()]
            shares.append([name, *rates, *(f"{row['share_of_stream'][c]:.0%}" for c in columns)])
    header = [
        f"share of the stream at {size_text(largest)}",
        "stream in MB/s: one way",
        "both ways",
    ]
    return [table([*header, *columns], shares), table(["ms", "size", *columns], times)]


def encryption(record: Record) -> list[str]:
    rows = results(record, "no limit")
    columns = list(rows[0]["us"])
    lines = [[size_text(row["bytes"]), *(number(row["us"][c]) for c in columns)] for row in rows]
    return [table(["µs", *columns], lines)]


def against_best(times: dict[str, float]) -> str:
    best = min((name for name in times if not name.startswith("tutti")), key=times.__getitem__)
    return f"{times['tutti'] / times[best]:.2f} (`{best}`)"


def many(record: Record) -> list[str]:
    lines = [
        [
            scenario_text(row["scenario"]),
            size_text(row["bytes"]),
            number(row["us"]["tutti"] / 1000),
            against_best(row["us"]),
            f"{row['memory_growth']['tutti'] / 2**20:.1f}",
        ]
        for row in results(record, "built-in costs")
    ]
    return [table(["", "size", "`auto` in ms", "`auto` ÷ best", "MiB beyond the buffers"], lines)]


def algorithms(record: Record) -> list[str]:
    lines = [
        [f"{scenario_text(scenario)}, {run}", *(against_best(case["us"]) for case in cases)]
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


def nccl(record: Record) -> list[str]:
    parts = []
    for name, run in record["runs"].items():
        rows, lines = (row for output in run["rounds"] for row in output["results"]), []
        for case, runs in group_by(rows, "case").items():
            own, other, added = (
                [row[f"{c}_ns"] for row in runs] for c in ("tutti", "nccl", "added")
            )
            times = [f"{statistics.median(times):,.0f}" for times in (own, other)]
            spread = f"{round(min(added))} to {round(max(added))}"
            lines.append([case, *times, f"**{round(statistics.median(added))}**", spread])
        parts.append(table([f"ns, {name}", "tutti's ABI", "NCCL's ABI", "added", "range"], lines))
    return parts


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


def frameworks(record: Record) -> list[str]:
    parts = []
    for run, title in [("core", "a core for each rank"), ("none", "ranks not bound")]:
        rows, lines = results(record, run), []
        for name in rows[0]["us"]:
            ours = f"{name.split()[0]} tutti"
            lead = statistics.geometric_mean(row["us"][name] / row["us"][ours] for row in rows)
            times = [number(row["us"][name]) for row in rows]
            lines.append([name, *times, "" if name == ours else f"**{number(lead)}**"])
        parts.append(table([f"µs, {title}", *(row["case"] for row in rows), "÷ tutti"], lines))
    lines = [
        [row["case"], number(statistics.median(row["ms"])), number(max(row["ms"]))]
        for row in results(record, "endings")
    ]
    return [*parts, table(["ms from a kill to the last exit", "median", "longest"], lines)]


def kills(record: Record) -> list[str]:
    undisturbed, *runs = results(record, "kills")
    lines = []
    for title, key in [
        ("a step with all ranks, ms", "step_ms"),
        ("from the kill to the end of the next step, ms", "next_step_ms"),
        ("from the kill to a step with the replacement, ms", "return_ms"),
        ("loss on held-out text", "loss"),
    ]:
        values = [run[key] for run in runs if run[key] is not None]
        figures = undisturbed[key], min(values), statistics.median(values), max(values)
        write = "{:.4f}".format if key == "loss" else number
        lines.append([title, *("" if one is None else write(one) for one in figures)])
    return [table([f"{len(runs)} runs", "undisturbed", "least", "median", "most"], lines)]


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
    "baseline-emerald-rapids": allreduce_leads,
    "bfloat16": allreduce_leads,
    "cores": cores,
    "collectives": collectives,
    "far": far,
    "hosts": hosts,
    "delay": delay,
    "encryption": encryption,
    "algorithms": algorithms,
    "many": many,
    "ucx": ucx,
    "options": with_and_without,
    "memory": memory,
    "partials": with_and_without,
    "survival": survival,
    "startup": startup,
    "nccl": nccl,
    "python": python,
    "pytorch": pytorch,
    "frameworks": frameworks,
    "kills": kills,
    "fused": fused,
}
