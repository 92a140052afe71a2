"""What an install admits, and what the test command fetches."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from radixkv.launch.checks import TESTED_SGLANG
from tests import programs

ROOT = Path(__file__).parents[1]
# Stands in for a conda client: `create -y -p ROOT ...` gives a program that works and one that does not.
CONDA = """#!/bin/sh
mkdir -p "$4/bin"
printf '#!/bin/sh\\necho "fetched $1"' > "$4/bin/llama-server"
printf '#!/bin/sh\\necho "no such library" >&2; exit 1' > "$4/bin/promtool"
chmod +x "$4"/bin/*
"""


def test_an_install_admits_only_the_sglang_releases_that_start():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    [sglang] = [each for each in map(Requirement, dependencies) if each.name == "sglang"]
    others = ["0.5.22", "0.5.23.post1", "0.5.24", "0.6.0", "1.0.0", "1.0.1.post1", "1.0.2", "1.1.0"]
    assert list(sglang.specifier.filter([*TESTED_SGLANG, *others])) == list(TESTED_SGLANG)


def test_a_fetched_program_is_offered_only_if_it_runs_and_a_failure_names_its_cause(tmp_path):
    path, cache = tmp_path / "path", tmp_path / "a user's cache"
    path.mkdir()
    (path / "micromamba").write_text(CONDA)
    (path / "micromamba").chmod(0o755)
    for name in ("env", "mkdir", "chmod"):
        (path / name).symlink_to(shutil.which(name))
    env = os.environ | {"PATH": str(path), "XDG_CACHE_HOME": str(cache)}

    said = subprocess.check_output([sys.executable, programs.__file__], env=env, text=True)

    [offered] = cache.glob("radixkv/test-programs/bin/*")
    assert subprocess.check_output([offered, "a b"], text=True) == "fetched a b\n"
    assert "Could not fetch llama-server" not in said
    assert "no such library" in said.split("Could not fetch promtool")[1].split("Fetching")[0]
