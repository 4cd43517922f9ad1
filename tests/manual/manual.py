#!/usr/bin/env python3
"""Checks the manual: that its links lead somewhere, and that its C and C++ examples compile.

A block of code is either an excerpt of a source file that other tests run, or stands alone. One
that stands alone is compiled here if it is C or C++, and run by tests/python/test_manual.py if it
is Python.
"""

import argparse
import re
import subprocess
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]

# The pages whose code is checked, and the sources that each may quote.
EXCERPTS = {
    "README.md": "examples/*.*",
    "docs/guide/*.md": "examples/*.*",
    "docs/reference/*.md": "examples/*.*",
    "docs/internals/adding-an-algorithm.md": "algorithms/*.*",
    "docs/internals/adding-a-transport.md": "examples/transport/*.*",
}
# Any other language is refused, so that a block cannot escape its test as "py" or "c++".
LANGUAGES = {"c", "cpp", "python", "cmake", "console", "json", "sh", "text"}
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wno-missing-field-initializers"]

FENCED = re.compile(r"^( *)(`{3,}|~{3,})(.*)\n((?:.*\n)*?)\1\2 *$", re.MULTILINE)
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)")


class Block(NamedTuple):
    place: str  # As "docs/guide/python.md:12".
    language: str
    needs_gpu: bool  # The fence reads "```python needs-gpu".
    code: str


def without_indents(text: str) -> str:
    return "".join(f"\n{line.lstrip()}" for line in text.splitlines()) + "\n"


def blocks_of(page: Path, root: Path) -> Iterator[Block]:
    text = page.read_text()
    for match in FENCED.finditer(text):
        language, *marks = match[3].split() or [""]
        line = text.count("\n", 0, match.start()) + 1
        place = f"{page.relative_to(root)}:{line}"
        yield Block(place, language, "needs-gpu" in marks, textwrap.dedent(match[4]))


def standalone_blocks(root: Path = ROOT) -> Iterator[Block]:
    """The blocks that are not an excerpt. An excerpt is a run of whole lines, at any indent."""
    for pages, sources in EXCERPTS.items():
        quotable = [without_indents(source.read_text()) for source in root.glob(sources)]
        for page in sorted(root.glob(pages)):
            for block in blocks_of(page, root):
                if not any(without_indents(block.code) in source for source in quotable):
                    yield block


def broken_examples(root: Path, cc: str, cxx: str, cuda: list[str]) -> Iterator[str]:
    compilers = {"c": [cc, "-xc", "-std=c99"], "cpp": [cxx, "-xc++", "-std=c++20"]}
    flags = [*WARNINGS, "-Werror", f"-I{ROOT}/include", *(f"-isystem{path}" for path in cuda)]
    for block in standalone_blocks(root):
        if block.language not in LANGUAGES:
            yield f"{block.place}: the block's language must be one of {sorted(LANGUAGES)}"
        elif block.language in compilers and block.needs_gpu and not cuda:
            print(f"Skipped, because {block.place} needs the CUDA Toolkit")
        elif block.language in compilers:
            command = [*compilers[block.language], *flags, "-c", "-o", "/dev/null", "-"]
            result = subprocess.run(command, input=block.code, capture_output=True, text=True)
            if result.returncode != 0:
                yield f"{block.place}: this is no excerpt, and does not compile:\n{result.stderr}"


def prose_of(page: Path) -> str:
    """The page with each fenced block left blank, so that lines keep their numbers."""
    return FENCED.sub(lambda match: "\n" * match[0].count("\n"), page.read_text())


def anchors_of(page: Path) -> set[str]:
    """The anchors that GitHub gives the page's headings. A repeated one gets -1, -2 and so on."""
    counts = Counter(
        re.sub(r"[^\w\- ]", "", LINK.sub("", heading).strip().lower()).replace(" ", "-")
        for heading in re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    )
    return {*counts, *(f"{name}-{i}" for name, count in counts.items() for i in range(1, count))}


def broken_links(root: Path) -> Iterator[str]:
    for page in sorted([*root.glob("*.md"), *root.glob("docs/**/*.md")]):
        for number, line in enumerate(prose_of(page).splitlines(), 1):
            for link in LINK.findall(re.sub(r"`[^`]*`", "", line)):
                if re.match(r"\w+:", link):
                    continue
                path, _, anchor = link.partition("#")
                target = page.parent / path if path else page
                place = f"{page.relative_to(root)}:{number}"
                if not target.exists():
                    yield f"{place}: {link} leads to no file"
                elif anchor and target.suffix == ".md" and anchor not in anchors_of(target):
                    yield f"{place}: {link} leads to no heading"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["links", "examples"])
    parser.add_argument("--root", type=Path, default=ROOT, help="the folder with the manual")
    parser.add_argument("--cc", default="cc")
    parser.add_argument("--cxx", default="c++")
    parser.add_argument("--cuda", nargs="*", default=[], help="the CUDA Toolkit's include folders")
    options = parser.parse_args()
    if options.check == "links":
        faults = list(broken_links(options.root))
    else:
        faults = list(broken_examples(options.root, options.cc, options.cxx, options.cuda))
    for fault in faults:
        print(fault)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
