"""Files as people save them give the clean result, and bad ones give the line, the key and the cause."""

import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from radixkv.config import ConfigError, Settings, Size, load

CLEAN = """\
model: org/name
sglang:
  trust-remote-code: true
kv-cache:
  mode: shadow
  tiers: [gpu, host-memory, nvme]
  host-memory: {size: 20GiB}
  nvme:
    size: 1GiB
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)

    def read(content):
        file = tmp_path / "settings.yaml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(file)

    return read


def test_the_release_form_needs_no_size_or_path(read, tmp_path):
    loaded = read("model: a/b\nrelease: {kv-cache: {tiers: [gpu, host-memory, nvme], share: stage}}")
    cache = loaded.kv_cache
    assert (cache.mode, cache.tiers, cache.block_size) == ("prod", ("gpu", "host-memory", "nvme"), 16)
    assert cache.nvme.path == tmp_path / "home/.cache/radixkv/port-30000"
    assert cache.nvme.size.unit == "bytes"
    assert read("model: a/b\nport: 30001").kv_cache.nvme.path != cache.nvme.path


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", " \t\n\n"),
        CLEAN.replace(": ", ":\t"),
        CLEAN.replace(" ", "\xa0"),
        "---\n" + CLEAN + "...\n",
        CLEAN.replace("-", "_"),
        CLEAN.replace("nvme", "NVMe").replace("host-memory", "Host Memory").replace("shadow", "Shadow"),
        CLEAN.replace("20GiB", "20 gib"),
        CLEAN.replace("trust-remote-code: true", "--trust-remote-code: Yes"),
        CLEAN.replace("[gpu, host-memory, nvme]", "gpu, host-memory, nvme"),
        CLEAN.replace("{size: 20GiB}", "{<<: [{size: 20GiB}, {size: 1GiB}]}"),
        CLEAN + "  gpu:\n  log: null\nport: '30000'\n",
    ],
    ids=lambda text: "",
)
def test_a_file_as_people_save_it_equals_the_clean_one(read, variant):
    assert read(variant) == read(CLEAN)


@pytest.mark.parametrize("word", ["off", "OFF", "'off'", "false"])
def test_a_bare_off_is_the_mode(read, word):
    assert read(f"model: a/b\nkv-cache: {{mode: {word}}}").kv_cache.mode == "off"


@pytest.mark.parametrize(
    ("text", "amount", "unit"),
    [
        ("20 GB", 20 * 10**9, "bytes"),
        ("20GiB", 20 * 2**30, "bytes"),
        ("1.5Ti", 3 * 2**39, "bytes"),
        ("4096 bytes", 4096, "bytes"),
        ("2048 tokens", 2048, "tokens"),
        ("2,048 Tokens", 2048, "tokens"),
        ("1.2M tokens", 1_200_000, "tokens"),
    ],
)
def test_sizes(text, amount, unit):
    assert Size.model_validate(text) == Size(amount=amount, unit=unit)


def test_a_size_converts_both_ways():
    assert Size.model_validate("1 MB").tokens(46_080) == 21
    assert Size.model_validate("21 tokens").bytes(46_080) == 967_680


def test_paths_are_relative_to_the_file(read, tmp_path, monkeypatch):
    (tmp_path / "weights").mkdir()
    (tmp_path / "chat.jinja").touch()
    monkeypatch.chdir("/")
    loaded = read(
        "model: weights\nkv-cache: {log: ~/log, trace: ../trace, nvme: {path: ./kv}}\n"
        "sglang: {chat-template: chat.jinja, tokenizer-path: org/name, lora-paths: [a=./a], download-dir: d}"
    )
    assert loaded.model == str(tmp_path / "weights")
    cache = loaded.kv_cache
    assert (cache.log, cache.trace) == (tmp_path / "home/log", tmp_path.parent / "trace")
    assert cache.nvme.path == tmp_path / "kv"
    assert loaded.sglang == {
        "chat-template": str(tmp_path / "chat.jinja"),
        "tokenizer-path": "org/name",
        "lora-paths": [f"a={tmp_path}/a"],
        "download-dir": str(tmp_path / "d"),
    }


def test_a_variable_is_a_value_and_never_yaml(read, monkeypatch):
    monkeypatch.setenv("PORT", "31000")
    monkeypatch.setenv("KEY", "0123: [${PORT} #")
    loaded = read("model: ${ABSENT:-a/b}\nport: ${PORT}\nsglang:\n  api-key: ${KEY}\n  warmups: $${PORT}")
    assert (loaded.model, loaded.port) == ("a/b", 31000)
    assert loaded.sglang == {"api-key": "0123: [${PORT} #", "warmups": "${PORT}"}
    assert "0123" not in repr(loaded)


def test_flag_values_keep_their_spelling(read):
    flags = read("model: a/b\nsglang: {a: 1.10, b: 0123, c: 12:30, d: {Top_K: 1.50, on: [1e3, '7']}}").sglang
    assert flags == {"a": "1.10", "b": "0123", "c": "12:30", "d": {"Top_K": 1.5, "on": [1000.0, "7"]}}


def test_settings_survive_the_trip_to_the_engine(read):
    loaded = read(CLEAN + "    drive-writes-per-day: unlimited\n")
    assert loaded.kv_cache.nvme.drive_writes_per_day is None
    assert Settings.model_validate_json(loaded.model_dump_json()) == loaded


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("prot: 1", "line 2: prot: unknown key; did you mean 'port'?"),
        ("tiers: [gpu]", "line 2: tiers: unknown key here; did you mean 'kv-cache.tiers'?"),
        ("release:\n kv-cache:\n  evicton: lru", "line 4: kv-cache.evicton: unknown key; did you mean 'evi"),
        ("release: {kv-cache: {}}\nkv-cache: {}", "line 2: release.kv-cache: duplicate key"),
        ("\nModel: c/d", "line 3: model: duplicate key, first set on line 1"),
        ("sglang:\n tp_size: 1\n tp-size: 2", "line 4: sglang.tp-size: duplicate key"),
        ("sglang:\n api-key:", "line 3: sglang.api-key: needs a value"),
        ("sglang: [--tp-size, 2]", "line 2: sglang: expected flags and their values"),
        ("port: 70000", "line 2: port: should be less than or equal to 65535, not '70000'"),
        ("port: yes", "line 2: port: should be a valid integer, not 'yes'"),
        ("host: localhost:80", "the port has its own key"),
        ("kv-cache: off", "line 2: kv-cache: expected keys under it, as in {mode: ...}"),
        ("kv-cache: {mode: on}", "kv-cache.mode: 'on' is not one of off, stock, shadow, prod"),
        ("kv-cache: {tiers: [gpu, nmve]}", "did you mean 'nvme'?"),
        ("kv-cache: {tiers: [nvme, gpu]}", "fastest first, from gpu down: [gpu, nvme]"),
        ("kv-cache: {tiers: []}", "from gpu down: [gpu]"),
        ("kv-cache: {block-size: 24}", "not a power of two"),
        ("kv-cache: {shutdown-timeout-s: nan}", "kv-cache.shutdown-timeout-s: should be a finite number"),
        ("kv-cache: {gpu: {size: 2048}}", "kv-cache.gpu.size: '2048' needs a unit"),
        ("kv-cache: {gpu: {size: '1,500 GB'}}", "is ambiguous"),
        ("kv-cache: {gpu: {size: 2.048 tokens}}", "is ambiguous"),
        ("kv-cache: {gpu: {size: 0GB}}", "out of range"),
        ("kv-cache: {gpu: {size: -1GB}}", "is not a size"),
        ("host: ${RADIXKV_ABSENT}", "line 2: host: the environment variable RADIXKV_ABSENT is unset"),
        ("kv-cache: {log: ${HOME}/log}", 'put "${NAME}" in quotes'),
        ("kv-cache:\n\tmode: prod", "line 3: not valid YAML: a tab"),
        ("---\nport: 1", "expected a single document"),
        ("host: !!python/name:os.sep", "tags are not supported"),
        ('host: "\\U99999999"', "invalid Unicode character"),
        ('"\\e[2J": 1', "\\x1b[2j: unknown key"),
    ],
)
def test_a_mistake_gets_one_line(read, rest, message):
    with pytest.raises(ConfigError) as refused:
        read(f"model: a/b\n{rest}\n")
    assert message in str(refused.value)
    assert str(refused.value).isprintable()


@pytest.mark.parametrize(
    "line",
    ["{api-key:hunter2}", "{api-key: hunter2", "{api-key: *hunter2}", "{api-key: !hunter2 }", "hunter2"],
)
def test_a_mistake_beside_a_key_does_not_show_it(read, line):
    with pytest.raises(ConfigError) as refused:
        read(f"model: a/b\nsglang: {line}\n")
    assert "hunter2" not in str(refused.value)


def _bomb(item):
    levels = (f"  a{n}: &a{n} {item.replace('?', ', '.join([f'*a{n - 1}'] * 9))}" for n in range(1, 12))
    return "sglang:\n  a0: &a0 {x: y}\n" + "\n".join(levels)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "expected settings"),
        (b"port: 1", "model: required"),
        ("model: a/b".encode("utf-16"), "save it as UTF-8"),
        ("#" * 4_000_001, "the limit of 4,000,000 characters"),
        ("a: " + "[" * 30_000, "beyond the limit"),
        ("a: &a [*a]", "beyond the limit"),
        (_bomb("[?]"), "beyond the limit"),
        (_bomb("{<<: [?]}"), "beyond the limit"),
        (f"a: &a {'x' * 2_100_000}\nb: *a", "beyond the limit"),
    ],
    ids=["empty", "no-model", "utf-16", "long", "deep", "cycle", "aliases", "merges", "long-alias"],
)
def test_what_is_not_a_settings_file_is_refused(read, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content)


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    for path, cause in ((tmp_path / "absent.yaml", "No such file"), (tmp_path, "Is a directory")):
        with pytest.raises(ConfigError, match=f"{path}: cannot read it: {cause}"):
            load(path)


_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(st.characters(), max_size=8) | st.just("x" * 5000),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["size", "amount"]), inner),
    max_leaves=3,
)
_KEYS = "model host port sglang sglang.x-dir release kv-cache.tiers kv-cache.log kv-cache.nvme"
_KEYS += " kv-cache.nvme.path kv-cache.nvme.size kv-cache.nvme.drive-writes-per-day kv-cache.gpu.size"
_KEYS += " tenants tenants.a tenants.a.api-keys prices prices.input state max-body-size kv-cache.secret"


@settings(derandomize=True, max_examples=300, deadline=None, suppress_health_check=list(HealthCheck))
@given(key=st.sampled_from(_KEYS.split()), value=_VALUES)
def test_any_value_is_taken_whole_or_refused_in_words(read, key, value):
    for name in reversed(key.split(".")):
        value = {name: value}
    try:
        loaded = read(json.dumps({"model": "a/b"} | value))
    except ConfigError as error:
        message = str(error)
    else:
        assert Path(loaded.kv_cache.nvme.path).is_absolute()
        assert Settings.model_validate_json(loaded.model_dump_json()) == loaded
        return
    assert message.isprintable()
    assert len(message) < 400


def test_ten_thousand_tenants_load(read):
    limits = "quota: {gpu: 4096 tokens, nvme: 2GiB}, ttl: 12h"
    lines = (f"  tenant-{n}: {{api-keys: [{n:064}], {limits}}}" for n in range(10_000))
    assert len(read("model: a/b\ntenants:\n" + "\n".join(lines)).tenants) == 10_000
