"""Keys from files, as people save them and as a slow mount gives them."""

import asyncio
import os

import pytest

from radixkv.config import ConfigError, key_files, load

SETTINGS = "model: a/b\ntenants: {acme: {api-key-files: acme.keys}, globex: {api-keys: g1}}"


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "settings.yaml").write_text(SETTINGS)
    return load(tmp_path / "settings.yaml")


@pytest.mark.parametrize("saved", [b"a1\na2", b"\xef\xbb\xbfa1\r\n\r\n  a2 \t\r\n", b"#old\n# new\na1\ra2\n"])
def test_a_file_gives_the_same_keys_however_it_was_saved(settings, tmp_path, saved):
    (tmp_path / "acme.keys").write_bytes(saved)
    assert asyncio.run(key_files.with_keys(settings)).tenants["acme"].api_keys == ("a1", "a2")


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (None, "No such file"),
        (b" \n", "holds no key"),
        (b"a1\nsecret word", "line 2: a key is"),
        ("secret".encode("utf-16"), "not UTF-8"),
        (b"secret\n" * 10_000, "longer than the limit"),
        (b"g1", "is also a key of 'acme'"),
    ],
    ids=range(6),
)
def test_a_fault_is_named_and_no_key_is(settings, tmp_path, saved, cause):
    if saved:
        (tmp_path / "acme.keys").write_bytes(saved)
    with pytest.raises(ConfigError, match=cause) as fault:
        asyncio.run(key_files.with_keys(settings))
    assert "secret" not in str(fault.value)


def test_a_tenant_needs_a_key_or_a_file(tmp_path):
    (tmp_path / "settings.yaml").write_text("model: a/b\ntenants: {acme: {weight: 2}}")
    with pytest.raises(ConfigError, match=r"tenants\.acme\.api-keys: required"):
        load(tmp_path / "settings.yaml")


def test_a_mount_that_hangs_stalls_nothing_else_and_is_given_up(settings, tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "acme.keys")
    writer = os.open(tmp_path / "acme.keys", os.O_RDWR)  # while it is open, a read of the pipe waits
    monkeypatch.setattr(key_files, "TIMEOUT_S", 0.2)

    async def scenario():
        reading = asyncio.create_task(key_files.with_keys(settings))
        turns = 0
        while not reading.done():
            turns += 1
            await asyncio.sleep(0)
        os.close(writer)
        return turns, reading.exception()

    turns, fault = asyncio.run(scenario())
    assert turns > 2
    assert "acme.keys took over 0.2 s" in str(fault)
