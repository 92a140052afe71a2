"""docs/configuration.md and configs/ say what the code does."""

import re
from functools import reduce
from pathlib import Path

import pytest
import yaml

from radixkv.config import conflicts, load
from radixkv.config.flags import SECRETS, server_flags
from radixkv.config.loader import all_keys
from radixkv.engine import cpu
from radixkv.server.access import FOR_TENANTS, OPEN

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
TENANTS = (ROOT / "docs/tenants.md").read_text(encoding="utf-8")
KEY_TABLE = MANUAL.split("## Keys")[1].split("\n## ")[0]
DEFAULTS = dict(re.findall(r"^\| `([^`]+)` \| ([^|]+) \|", KEY_TABLE, re.MULTILINE))


def test_every_key_is_listed_and_no_other():
    assert sorted(DEFAULTS) == sorted(all_keys())


def test_the_listed_defaults_are_the_real_ones(tmp_path):
    (tmp_path / "least.yaml").write_text("model: a/b\nkv-cache: {remote: {url: 'valkey://cache'}}")
    resolved = load(tmp_path / "least.yaml").model_dump(mode="json", by_alias=True)
    literal = {key: text for key, text in DEFAULTS.items() if re.fullmatch("`[^`~]+`", text)}
    assert len(literal) > 10
    for key, text in literal.items():
        word = text.strip("`")
        assert reduce(dict.get, key.split("."), resolved) in (word, yaml.safe_load(word)), key


def test_every_refused_flag_and_secret_is_listed():
    names = {*SECRETS, *conflicts.VARIABLES}.union(*conflicts.BY_MODE.values())
    assert [name for name in sorted(names) if f"`{name}`" not in MANUAL] == []


def test_every_route_for_tenants_is_listed():
    listed = re.findall(r"`(/[^`]+)`", TENANTS.split("| Who |")[1].split("| `sglang.admin")[0])
    assert [path for path in (*OPEN, *FOR_TENANTS) if not path.startswith(tuple(listed))] == []


@pytest.mark.parametrize("page", [MANUAL, TENANTS], ids=["configuration", "tenants"])
def test_the_examples_load(page, tmp_path, monkeypatch):
    for name in re.findall(r"\$\{(\w+_KEY)\}", page):
        monkeypatch.setenv(name, name.lower())
    examples = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    assert examples
    for example in examples:
        (tmp_path / "example.yaml").write_text(example)
        assert server_flags(load(tmp_path / "example.yaml"), None)["model-path"]


@pytest.mark.parametrize("cpu_defaults", [None, cpu.FLAGS], ids=["gpu", "cpu"])
@pytest.mark.parametrize(
    ("name", "mode"), [("quickstart", "prod"), ("shadow", "shadow"), ("production", "prod")]
)
def test_the_shipped_configs_suit_either_device(name, mode, cpu_defaults):
    settings = load(ROOT / f"configs/{name}.yaml")
    assert (settings.kv_cache.mode, settings.kv_cache.tiers) == (mode, ("gpu", "host-memory", "nvme"))
    assert server_flags(settings, cpu_defaults).get("device") == (cpu_defaults and "cpu")
