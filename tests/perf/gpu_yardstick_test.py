"""The GPU yardstick's script: its verdicts on made-up figures, and its runs of made-up programs."""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Callable
from itertools import product
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "perf/yardstick/gpu/gpu_yardstick.py"
SIZES = [8, 64, 512, *(size << 10 for size in (4, 16, 64, 256))]
SIZES += [size << 20 for size in (1, 4, 16, 64, 256)]
USUAL = {"tutti": 10.5, "bare": 10.0, "nccl": 21.0}


class GpuYardstick(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.file = self.folder / "results.json"

    def script(self, *flags: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [sys.executable, "-B", SCRIPT, self.file, *flags],
            env=os.environ | {"PATH": str(self.folder)},
            capture_output=True,
            text=True,
        )

    def verdicts(self, change: Callable[[str, int, str, int], float | None]) -> list[str]:
        """`change` gives the factor on a cell's usual time, or None to leave the cell out."""
        runs = []
        for library, ranks, mode in product(USUAL, (2, 4, 8), ("plain", "graph")):
            # Only the median of a cell's rounds may count.
            cells = {
                size: [1000, USUAL[library] * factor, 0.001]
                for size in SIZES
                if (factor := change(library, ranks, mode, size)) is not None
            }
            run = {"library": library, "ranks": ranks, "mode": mode, "error": None}
            runs.append(run | {"microseconds": cells})
        self.file.write_text(json.dumps({"runs": runs}))
        done = self.script("--show")
        self.assertEqual(done.returncode, 0, done.stderr)
        self.text = done.stdout
        lines = self.text.split("\n\n")[-1].splitlines()
        return [line.split(": ")[1] for line in lines if not line.startswith(" ")]

    def with_one(self, cell: tuple[str, int, str, int], factor: float | None) -> list[str]:
        return self.verdicts(lambda *each: factor if each == cell else 1)

    def test_all_targets_are_met(self) -> None:
        self.assertEqual(self.verdicts(lambda *_: 1), ["met"] * 3)
        self.assertIn("graph: 2.00x on average", self.text)
        self.assertRegex(self.text, r"8 ranks, plain, 4 MiB +10.50 +10.00 +21.00 +-")

    def test_small_calls_count_up_to_16_kib_and_in_a_graph(self) -> None:
        self.assertEqual(self.with_one(("tutti", 4, "graph", 16384), 1.23), ["met"] * 3)
        self.assertEqual(self.with_one(("tutti", 4, "plain", 16384), 1.5), ["met"] * 3)
        self.assertEqual(self.with_one(("tutti", 4, "graph", 65536), 1.5), ["met"] * 3)
        self.assertEqual(
            self.with_one(("tutti", 4, "graph", 16384), 1.25), ["MISSED", "met", "met"]
        )
        self.assertIn("the worst is 1.31x (4 ranks, graph, 16 KiB)", self.text)

    def test_the_largest_call_counts_in_both_modes(self) -> None:
        for mode in ("plain", "graph"):
            verdicts = self.with_one(("tutti", 8, mode, 256 << 20), 1.06)
            self.assertEqual(verdicts, ["met", "MISSED", "met"])

    def test_one_cell_behind_nccl_is_a_miss(self) -> None:
        self.assertEqual(self.with_one(("nccl", 2, "plain", 64), 0.45)[2], "MISSED")
        self.assertIn("behind: 0.90x (2 ranks, plain, 64 B)", self.text)

    def test_neither_one_cell_nor_one_mode_carries_the_mean(self) -> None:
        def change(library: str, ranks: int, mode: str, size: int) -> float:
            if (library, mode) != ("nccl", "plain"):
                return 1
            return 50 if (ranks, size) == (2, 8) else 0.6

        self.assertEqual(self.verdicts(change)[2], "MISSED")

    def test_a_missing_cell_meets_no_target(self) -> None:
        self.assertEqual(
            self.with_one(("tutti", 2, "graph", 8), None),
            ["INCOMPLETE, 14 of 15 cells", "met", "INCOMPLETE, 71 of 72 cells"],
        )
        self.assertEqual(self.verdicts(lambda *_: None)[1], "INCOMPLETE, 0 of 6 cells")

    def test_a_program_that_fails_hangs_or_is_missing_stops_no_other(self) -> None:
        for library, body in {
            "tutti": "echo 'cell 8 1 2'; echo 'failed: a wrong result' >&2; exit 1",
            "bare": "echo 'cell 8 3'; [ $2 = graph ] || exec /bin/sleep 60",
            "copy": "echo 'device 1 x Mock'; echo 'cell 8 4'",
        }.items():
            program = self.folder / f"gpu_with_{library}"
            program.write_text(f"#!/bin/sh\n{body}\n")
            program.chmod(0o755)
        self.assertEqual(self.script("--ranks", "2", "--seconds", "5").returncode, 1)
        tutti, bare, nccl, copy = json.loads(self.file.read_text())["runs"][:4]
        self.assertIn("a wrong result", tutti["error"])
        self.assertIn("stopped after", bare["error"])
        self.assertIn("gpu_with_nccl", nccl["error"])
        self.assertEqual([tutti["microseconds"], bare["microseconds"]], [{"8": [1, 2]}, {"8": [3]}])
        self.assertEqual((copy["error"], copy["device"]), (None, "1 x Mock"))


if __name__ == "__main__":
    unittest.main()
