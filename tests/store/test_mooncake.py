import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.programs import MOONCAKE_LIBRARIES, needs


@needs(*MOONCAKE_LIBRARIES)
@pytest.mark.skipif(not find_spec("mooncake"), reason="Mooncake is not installed")
def test_mooncake_over_tcp_shares_heals_purges_and_survives_a_hung_master(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.store.mooncake_round", tmp_path / "seen.json"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"MC_STORE_MEMCPY": "0"},  # or clients on one host would skip the socket
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen.pop("hung") in ([[0, "io"]], [[0, "unavailable"]])
    assert seen == {
        "put": [[80, None], [10, None]],
        "shared": [80, [80, "missing"], 0],
        "holds": [False, True, False, True],
        "damaged": [[[5, "corrupt"], True]] * 3,
        "ttl": [[0, "unavailable"], 0],
        "purged": [[0, None], 0, [10, None]],
    }
