"""Reads the files that perf/measure writes, and formats their values as Markdown."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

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


def counted(count: str, noun: str) -> str:
    return f"{count} {noun}{'' if count == '1' else 's'}"


def scenario_text(scenario: str) -> str:
    match = re.fullmatch(r"(hosts|shm|tcp)(\d+)(?:x(\d+)|on(\d+))?", scenario)
    assert match, scenario
    kind, count, each, in_all = match.groups()
    if kind == "hosts":
        return f"{count} hosts" + (f" of {counted(each, 'rank')}" if each else "")
    cores = f" of {counted(each, 'core')}" if each else ""
    cores += f" on {counted(in_all, 'core')}" if in_all else ""
    return f"{count} ranks{cores}, {'TCP' if kind == 'tcp' else 'shared memory'}"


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
    if hops := sorted({round(output["hop_ns"]) for output in outputs if output.get("hop_ns")}):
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
