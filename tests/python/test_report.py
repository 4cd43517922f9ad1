"""The summary that ends scripts/test, on real results of ctest and pytest."""

import os
import subprocess
import sys
from pathlib import Path

REPORT = Path(__file__).parents[1] / "report.py"


def run_ctest(folder, run, **scripts):
    tests = (f"add_test({name} sh -c [[{script}]])\n" for name, script in scripts.items())
    (folder / "CTestTestfile.cmake").write_text("".join(tests))
    subprocess.run(["ctest", "--output-junit", f"{run}.xml"], cwd=folder, capture_output=True)


def report(folder, *arguments, ci=""):
    command = [sys.executable, REPORT, "--folder", folder, *arguments]
    done = subprocess.run(command, env=os.environ | {"CI": ci}, capture_output=True, text=True)
    return done.returncode, done.stdout.splitlines()


def test_skips_are_listed_and_only_a_gpu_tests_may_pass_in_ci(tmp_path):
    run_ctest(tmp_path, "cpp", fine="true", hosts="echo Skipped, because it needs root")
    (tmp_path / "test_it.py").write_text(
        "import pytest\ndef test_fine(): pass\ndef test_it(): pytest.skip('it needs a GPU')\n"
    )
    options = ["--junitxml=python.xml", "-o", "junit_family=xunit1"]
    subprocess.run([sys.executable, "-m", "pytest", *options], cwd=tmp_path, check=True)

    assert report(tmp_path, "cpp", "python") == (
        0,
        [
            "Skipped, because it needs root:",
            "  [cpp] hosts",
            "Skipped, because it needs a GPU:",
            "  [python] test_it.py::test_it",
            "2 passed, 0 failed, 2 skipped",
        ],
    )
    status, lines = report(tmp_path, "cpp", "python", ci="true")
    assert (status, lines[-1]) == (1, "2 passed, 1 failed, 1 skipped")

    assert report(tmp_path, "--need-root", "cpp", "python") == (0, ["hosts"])
    run_ctest(tmp_path, "cpp-root", hosts="true")
    status, lines = report(tmp_path, "cpp", "python", ci="true")
    assert (status, lines[-1]) == (0, "3 passed, 0 failed, 1 skipped")


def test_neither_a_skip_nor_a_missing_run_hides_a_failure(tmp_path):
    run_ctest(tmp_path, "cpp", half="echo Skipped, because it needs root; echo the cause; false")
    assert report(tmp_path, "--need-root", "cpp") == (0, [])
    status, lines = report(tmp_path, "cpp", "missing")
    assert (status, lines[-1]) == (1, "0 passed, 2 failed, 0 skipped")
    assert "the cause" in Path(lines[2].strip()).read_text()
