#!/usr/bin/env python3
"""Sums up runs of ctest and pytest: what failed, what was skipped and why, and the totals.

A run is NAME.xml, in JUnit's form, and NAME-root.xml for those of its tests that ran again as root.
With CI=true, any skip but a GPU test's is a failure.
"""

import argparse
import os
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

# Catch2 cannot skip, so a C++ test prints its reason and passes.
SKIP_LINE = re.compile(r"\b[Ss]kipped(?:, because|:) (.*)")


@dataclass
class Result:
    name: str
    failed: bool = False
    skip_reason: str = ""
    output: str = ""

    @property
    def needs_root(self) -> bool:
        return not self.failed and re.search(r"\broot\b", self.skip_reason) is not None

    @property
    def may_skip_in_ci(self) -> bool:
        about_gpu = re.search(r"gpu|cuda", f"{self.name} {self.skip_reason}", re.IGNORECASE)
        return about_gpu is not None and not self.needs_root


def read_case(case: ElementTree.Element) -> Result:
    name = case.attrib["name"]
    output = "".join(case.itertext())
    failed = case.find("failure") is not None or case.find("error") is not None
    if "status" in case.attrib:  # ctest's, which calls a test skipped if its program is missing
        reasons = "; ".join(sorted(set(SKIP_LINE.findall(output))))
        return Result(name, case.attrib["status"] != "run", reasons, output)
    skip = case.find("skipped")
    reason = "" if skip is None else skip.get("message") or "it gives no reason"
    return Result(f"{case.get('file')}::{name}", failed, reason, output)


def read_run(folder: Path, run: str) -> list[Result]:
    def read(path: Path) -> list[Result]:
        try:
            return [read_case(case) for case in ElementTree.parse(path).iter("testcase")]
        except (OSError, ElementTree.ParseError) as error:
            return [Result("the run left no results", failed=True, output=str(error))]

    results = read(folder / f"{run}.xml")
    if (as_root := folder / f"{run}-root.xml").exists():
        again = read(as_root)
        names = {result.name for result in again}
        results = [one for one in results if not (one.needs_root and one.name in names)] + again
    return results


def keep_log(folder: Path, title: str, output: str) -> Path:
    path = folder / "failed" / (re.sub(r"\W+", "-", title)[:200] + ".log")
    path.parent.mkdir(exist_ok=True)
    path.write_text(output)
    return path


def summarise(folder: Path, runs: list[str]) -> int:
    """Returns the number of failures."""
    in_ci = os.environ.get("CI") == "true"
    passed = 0
    failures = []
    skips = defaultdict(list)
    for run in runs:
        for result in read_run(folder, run):
            title = f"[{run}] {result.name}"
            if result.failed:
                failures.append(f"{title}\n    {keep_log(folder, title, result.output)}")
            elif not result.skip_reason:
                passed += 1
            elif in_ci and not result.may_skip_in_ci:
                failures.append(f"{title}\n    may not be skipped in CI: {result.skip_reason}")
            else:
                skips[result.skip_reason].append(title)
    for reason, titles in skips.items():
        print(f"Skipped, because {reason}:", *titles, sep="\n  ")
    if failures:
        print("Failed:", *failures, sep="\n  ")
    print(f"{passed} passed, {len(failures)} failed, {sum(map(len, skips.values()))} skipped")
    return len(failures)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="NAME")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "build/results")
    parser.add_argument("--need-root", action="store_true", help="list the tests that need root")
    arguments = parser.parse_args()
    if not arguments.need_root:
        return int(summarise(arguments.folder, arguments.runs) > 0)
    for run in arguments.runs:
        for result in read_run(arguments.folder, run):
            if result.needs_root:
                print(result.name)
    return 0


if __name__ == "__main__":
    sys.exit(main())
