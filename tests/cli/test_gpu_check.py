import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/gpu_check.py"


@pytest.mark.slow
def test_a_rehearsal_records_a_failed_part_and_goes_on(tmp_path):
    words = [sys.executable, SCRIPT, *"--rehearse 124M tests exact scan --batch 0 --seconds 1200".split()]  # noqa: SIM905
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    found = json.loads((tmp_path / "gpu_check.json").read_text())
    assert done.returncode == 1 and "a contender failed" in found["124M"]["error"]
    assert found["tests"] == {"outcome": "passed"}
    assert found["exact"]["same bits again"] and found["exact"]["time over the default's"] > 0
    assert found["scan"]["tokens/s"] > 0 and found["scan"]["kernel"] == "blockwise attention"
