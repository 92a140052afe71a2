"""Stats and controls over every rank of every data-parallel group."""

import pytest

from radixkv.core import commands
from radixkv.core.layout import KV, KvLayout, Part

STATE = KvLayout(64, (Part(KV, 100), Part("state", point_bytes=20_000)), point_grid_tokens=64)


def rank(**nvme):
    figures = {"used_tokens": 32, "hung_now": 0, "pending_reads": 1, "read_bytes_total": 10, "generation": 3}
    figures |= {"restores_declined_total": 2, "state": "ok", "partitions": {"acme": 16}}
    return {"tiers": {"gpu": {"used_tokens": 64, "used_points": 1}, "nvme": figures | nvme}, "errors": 0}


async def test_stats_add_up_groups_and_show_any_ranks_trouble(start):
    schedulers = start(groups=2, ranks=2, tenants={"acme": {"api-keys": ["a"], "namespace": "acme"}})
    schedulers.results[commands.ReportTiers] = [
        [rank(), rank(hung_now=1)],
        [rank(), rank(hung_now=2, state="failed")],
    ]
    stats = (await schedulers.http.get("/radixkv/stats")).json()
    nvme = stats["tiers"]["nvme"]
    assert (nvme["hung_now"], nvme["pending_reads"], nvme["read_bytes_total"]) == (3, 4, 40)
    assert (nvme["used_tokens"], nvme["restores_declined_total"], nvme["generation"]) == (64, 4, 3)
    assert (nvme["capacity_tokens"], nvme["state"]) == (2 * 65_536, "failed")
    assert nvme["namespaces"] == {"acme": {"used_tokens": 32}}
    assert (stats["engine"]["groups"], stats["engine"]["gpu_tokens"]) == (2, 8192)


async def test_the_engines_layout_and_notices_are_printed_and_listed(start, capsys):
    schedulers = start(layout=STATE, points={"gpu": 5}, notices=["The remote tier is off."])
    schedulers.results[commands.ReportTiers] = [[rank()]]
    stats = (await schedulers.http.get("/radixkv/stats")).json()
    engine, gpu = stats["engine"], stats["tiers"]["gpu"]
    assert (engine["block_size"], engine["bytes_per_token"], engine["point_bytes"]) == (64, 100, 20_000)
    assert [part["name"] for part in engine["parts"]] == ["kv", "state"]
    assert (gpu["used_bytes"], gpu["capacity_bytes"]) == (6400 + 20_000, 409_600 + 100_000)
    assert engine["notices"] == ["The remote tier is off."]
    assert "The remote tier is off." in capsys.readouterr().out


async def test_controls_wait_for_every_group(start):
    schedulers = start(groups=2)
    sound = {"ok": True, "transfers": 0, "locked_tokens": 0, "leaked_tokens": 0}
    schedulers.results = {
        commands.Evict: [[{"evicted_tokens": 16}] * 2, [{"evicted_tokens": 32}] * 2],
        commands.Check: [
            [sound, sound | {"leaked_tokens": 16}],
            [sound, sound | {"ok": False, "problem": "p"}],
        ],
        commands.Digest: [[{"gpu": []}], [{"gpu": ["a", "b"]}]],
        commands.SwitchNvme: [[{"state": "ok"}], [{"error": "it broke", "status": 500}]],
    }
    post = schedulers.http.post
    assert (await post("/radixkv/evict", json={"tier": "gpu"})).json() == {"evicted_tokens": 48}
    assert (await post("/radixkv/check")).json() == sound | {"ok": False, "problem": "p", "leaked_tokens": 16}
    digest = (await post("/radixkv/digest", json={"input_ids": [1]})).json()
    assert digest["groups"] == [{"gpu": []}, digest["tiers"]]
    assert len(digest["tiers"]["gpu"]) == 2
    failed = await post("/radixkv/tiers/nvme", json={"enabled": True})
    assert (failed.status_code, failed.json()["detail"]) == (500, "it broke")


@pytest.mark.parametrize(
    ("erasures", "status"),
    [
        ({"pending": 0}, 200),
        ({"pending": 1, "problem": "Redis is silent"}, 200),
        ({"pending": 1, "problem": "Redis is silent", "durable": False}, 503),
    ],
)
async def test_a_flush_fails_if_its_purge_could_be_forgotten(start, erasures, status):
    schedulers = start(groups=2)
    schedulers.results[commands.CountErasures] = [[{"pending": 0}], [{"pending": 0}, erasures]]
    answer = await schedulers.http.post("/flush_cache")
    assert answer.status_code == status
    assert ("flushed" if status == 200 else "Redis is silent") in answer.text
