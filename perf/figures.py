#!/usr/bin/env python3
"""Write the tables of docs/performance.md, and docs/allreduce.svg, from perf/results.

In the page, the text between `<!-- NAME.json -->` and `<!-- end -->` is made from that one file.
"""

import argparse
import difflib
import json
import re
import sys
from pathlib import Path

from plot import plot
from records import provenance
from tables import SECTIONS

ROOT = Path(__file__).resolve().parent.parent
BLOCK = re.compile(r"<!-- ([\w-]+)\.json -->\n.*?<!-- end -->", re.DOTALL)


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

    def block(match: re.Match[str]) -> str:
        name = match[1]
        parts = [f"There are no results yet. `perf/measure {name}` makes them."]
        if name in records:
            parts = [*SECTIONS[name](records[name]), provenance(records[name])]
        return "\n\n".join([f"<!-- {name}.json -->", *parts, "<!-- end -->"])

    problems = []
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
