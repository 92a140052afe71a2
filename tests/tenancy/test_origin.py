"""A settings file that is read again, under the command line that its server started with."""

import pytest

from radixkv.config.document import Document
from radixkv.config.loader import checked
from radixkv.config.origin import Origin

FILE = """
model: a/b
sglang: {tp: 1, admin-api-key: first}
kv-cache: {mode: stock, gpu: {size: 2GiB}}
tenants: {acme: {api-keys: a1}}
"""


@pytest.mark.parametrize(
    ("old", "new", "keys"),
    [
        ("a1", "a2", []),
        ("2GiB", "2048 MiB", []),
        ("mode: stock", "mode: off", []),
        ("tp: 1", "tp: 4", []),
        ("model: a/b", "model: a/b\nhost: 127.0.0.1", []),
        ("2GiB", "3GiB", ["kv-cache.gpu.size"]),
        (", gpu: {size: 2GiB}", "", ["kv-cache.gpu.size"]),
        ("first", "second", ["sglang.admin-api-key"]),
        ("model: a/b", "model: a/b\nport: 31000", ["port"]),
    ],
)
def test_only_what_would_differ_after_a_restart_needs_one(tmp_path, old, new, keys):
    file = tmp_path / "settings.yaml"
    file.write_text(FILE)
    document = Document(file)
    document.remove("sglang.tp")
    document.override("sglang.tp-size", 2, "the command line")
    document.override("kv-cache.mode", "shadow", "the command line")
    running = checked(document, lambda settings: settings)
    origin = Origin.model_validate_json(Origin.of(document).model_dump_json())

    file.write_text(FILE.replace(old, new))
    wanted = checked(again := origin.read(), lambda settings: settings)
    assert (wanted.kv_cache.mode, wanted.sglang["tp-size"]) == ("shadow", 2)
    assert origin.needing_restart(running, wanted, again) == keys
