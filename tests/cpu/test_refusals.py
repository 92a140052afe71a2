"""Commands that start servers refuse bad input before they start one."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from radixkv.cli import main
from radixkv.harness.options import scratch_folder


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["selftest", "absent.yaml"], "absent.yaml"),
        (["selftest", "typo.yaml"], "did you mean 'tiers'"),
        (["demo", "--sglang", "dtype=float16"], "expected a YAML mapping"),
        (["demo", "--sglang", "[" * 5000], "expected a YAML mapping"),
        (["demo", "--model", "./absent", "--scratch", "."], "absent"),
        (["bench", "ttft", "--rounds", "0"], "--rounds"),
        (["bench", "ttft", "--scratch", "absent"], "does not exist"),
        (["bench", "ttft", "--scratch", ".", "--sglang", "{hicache-ratio: 9}"], "hicache-ratio"),
    ],
)
def test_bad_input_exits_2_and_names_the_cause(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.yaml").write_text("model: some/model\nkv-cache: {tier: [gpu]}\n")
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 2
    assert cause in result.output
    assert "Traceback" not in result.output
    assert [path.name for path in tmp_path.iterdir()] == ["typo.yaml"]


def test_a_relative_scratch_folder_is_found_from_any_other_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with scratch_folder(Path(), "test") as folder, monkeypatch.context() as server:
        server.chdir("/")
        assert folder.is_dir()
