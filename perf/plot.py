"""Draws docs/allreduce.svg."""

import math
from collections.abc import Iterable

from records import Record, Row, group_by, results, scenario_text, size_text

# The SVG attributes of each library's line. Later lines are drawn on top.
STYLES = {
    "Gloo": 'stroke="#777777"',
    "MPICH": 'stroke="#8e6bb5"',
    "oneCCL": 'stroke="#56b4e9"',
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
    styles = {name: STYLES[name] for name in STYLES if any(name in row["us"] for row in rows)}
    highest = math.ceil(
        max(speed(row, name) for row in rows for name in styles if name in row["us"])
    )
    unit = (bottom - top) / highest
    ticks = range(0, highest + 1, math.ceil(highest / 8))
    scenarios = group_by(rows, "scenario")
    width = left + max(len(scenarios), 4) * (panel + gap)

    shapes = [svg_text(22, (top + bottom) / 2, "speed (best other library = 1)", angle=-90)]
    shapes += [svg_text(left - 10, bottom - tick * unit + 4, str(tick), "end") for tick in ticks]
    for index, (name, style) in enumerate(reversed(styles.items())):
        x = left + index * min(130, (width - left) // len(styles))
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
        for name, style in styles.items():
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
