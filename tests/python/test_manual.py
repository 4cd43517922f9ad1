"""Runs the manual's Python examples, and shows that tests/manual/manual.py finds faults."""

import runpy
import sys
from types import SimpleNamespace

import pytest
from ranks import PROGRAMS, ROOT, output_of

manual = SimpleNamespace(**runpy.run_path(ROOT / "tests/manual/manual.py"))
EXAMPLES = [block for block in manual.standalone_blocks() if block.language == "python"]

TUTTI_RUN = [PROGRAMS / "tutti-run", "-n", 2, sys.executable]


@pytest.mark.parametrize("block", EXAMPLES, ids=lambda block: block.place)
def test_example_runs_on_two_ranks(block, tmp_path):
    if block.needs_gpu:
        compile(block.code, block.place, "exec")
        return
    program = tmp_path / "example.py"
    program.write_text(f"{block.code}\nprint('the example has ended')\n")
    assert output_of(*TUTTI_RUN, program, cwd=tmp_path).count("the example has ended") == 2


def write(root, path, text):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_text(text)


def test_a_block_must_compile_or_be_an_excerpt(tmp_path):
    write(tmp_path, "examples/sum.c", "int main(void) {\n  int sum = 1;\n  return sum;\n}\n")
    blocks = [
        ("c", "int sum = 1;\nreturn sum;"),
        ("c", "int twice(int x) { return 2 * x; }"),
        ("c", "int sum = 2;\nreturn sum;"),
        ("c", "int one(int unused) { return 1; }"),
        ("py", "print(1)"),
        ("python", "print(1)"),
    ]
    write(tmp_path, "README.md", "".join(f"```{kind}\n{code}\n```\n" for kind, code in blocks))
    faults = manual.broken_examples(tmp_path, "cc", "c++", [])
    assert [fault.split(": ")[0] for fault in faults] == [f"README.md:{n}" for n in (8, 12, 15)]
    assert list(manual.standalone_blocks(tmp_path))[-1].code == "print(1)\n"


def test_a_link_must_lead_to_a_file_and_a_heading(tmp_path):
    write(tmp_path, "docs/a.md", "# Lost: `PEER_LOST`\n## Twice\n## Twice\n```sh\n# comment\n```\n")
    good = ["docs", "docs/a.md#lost-peer_lost", "docs/a.md#twice-1", "https://example.org/b.md"]
    bad = ["docs/b.md", "docs/a.md#twice-2", "docs/a.md#comment", "#twice"]
    write(tmp_path, "README.md", "".join(f"[text]({link})\n" for link in good + bad))
    assert [fault.split()[1] for fault in manual.broken_links(tmp_path)] == bad
