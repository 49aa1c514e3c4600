"""A short run of bench/chaos.py."""

import json
import subprocess
import sys

from harness import ROOT


def test_every_request_is_accounted_for_through_kills_freezes_drains_and_scaling():
    command = [sys.executable, ROOT / "bench/chaos.py", "--requests", "1000", "--ignore-memory"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    result = json.loads(run.stdout)
    assert result["endings"]["finished"] > 500
    assert result["resumed"] > 0
