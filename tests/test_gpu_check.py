"""`make gpu-check` at small sizes on the CPU, so that it is known to work when there is a GPU."""

import os
import re
import subprocess
import sys

from benchmarks.gpu_check import ROOT, STEPS


def check(folder, *options):
    """The exit status, and each row's result and findings."""
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--output", folder, *options]
    status = subprocess.run(command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}).returncode
    rows = [line.strip("| ").split(" | ") for line in (folder / "table.md").read_text().splitlines()[2:]]
    return status, [(result, found) for _, result, _, found in rows]


def test_every_step_runs(tmp_path):
    status, rows = check(tmp_path, "--small", "--seconds", "390")
    assert (status, [result for result, _ in rows]) == (0, ["ok"] * len(STEPS)), rows
    card, _, tests, shortage, *builds = (found for _, found in rows)
    assert card.startswith("No GPU") and re.match(r"\d\d skipped", tests)
    assert re.search("became [12] .* in tiles", shortage)
    assert all(re.search(r"×\d.* tuned script.*% of the bare model.* latents within", found) for found in builds)


def test_it_goes_on_after_a_failure_and_says_why(tmp_path):
    status, rows = check(tmp_path, "--only", "card", "tests")
    assert status == 1 and len(rows) == 2
    assert all(result == "**failed**" and "sees no GPU" in found for result, found in rows)


def test_it_ends_when_its_time_is_up(tmp_path):
    status, rows = check(tmp_path, "--small", "--seconds", "0.1")
    assert status == 1 and rows[0][1].startswith("Stopped") and rows[-1][1] == "Not run: the time was up."
