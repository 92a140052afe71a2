"""Where the adapter meets SGLang: overrides, the host pool's size, weight updates and paired loads."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from typing_extensions import override

from radixkv.engine.cuda import has_gpu
from radixkv.engine.scheduler import overrides


class Theirs:
    def evict(self, tokens, *, level):
        pass

    def reset(self):
        pass


@pytest.mark.parametrize(
    ("name", "method", "problem"),
    [
        ("evict", override(lambda self, tokens, **rest: None), None),
        ("evict_all", override(lambda self: None), "Theirs has no method evict_all"),
        ("evict", override(lambda self, tokens: None), "Theirs.evict takes other arguments than ours"),
        ("reset", lambda self: None, "Ours.reset hides a member of Theirs"),
    ],
)
def test_an_override_that_no_longer_fits_is_named(name, method, problem):
    ours = type("Ours", (Theirs,), {"__module__": "radixkv.example", name: method})
    assert overrides.problems(ours) == [problem] * bool(problem)


@pytest.fixture
def host_tokens(monkeypatch, tmp_path):
    """The tokens that the quick start's model gets in host memory, with this much free after loading."""
    from radixkv.cache.ranks import RankGroup
    from radixkv.cache.sizes import GpuPools
    from radixkv.config import KvCache, runtime
    from radixkv.core.layout import KvLayout
    from radixkv.engine.scheduler import host_sizing

    monkeypatch.setenv(runtime.VARIABLE, str(tmp_path))
    monkeypatch.setattr(host_sizing, "get_parallel", lambda: SimpleNamespace(attn_dp_enabled=False))
    monkeypatch.setattr(host_sizing, "_free_huge_page_bytes", lambda: 0)

    def sized(free_gib, size=None):
        monkeypatch.setattr(host_sizing, "available_host_memory_bytes", lambda: int(free_gib * 2**30))
        cache = KvCache.model_validate(
            {"nvme": {"path": "kv", "size": "1GiB"}, "host-memory": {"size": size}}
        )
        gpu = GpuPools(KvLayout.plain(16, 46_080), 4096)
        return host_sizing.host_tokens(cache, gpu, SimpleNamespace(world=RankGroup()))

    return sized


def test_the_host_pool_needs_no_reserve_beyond_its_size(host_tokens):
    assert host_tokens(0.6, "12288 tokens") == 12288
    assert host_tokens(3) == 8192
    assert host_tokens(3, "1024 tokens") == 1024


@pytest.mark.parametrize(("free_gib", "size"), [(0.5, "12288 tokens"), (0.02, None), (3, "8 tokens")])
def test_a_host_pool_that_cannot_work_is_refused_by_our_own_key(host_tokens, free_gib, size):
    with pytest.raises(RuntimeError, match=r"^kv-cache\.host-memory\.size"):
        host_tokens(free_gib, size)


def test_a_command_that_raises_is_answered_with_the_error(monkeypatch):
    from radixkv.cache.ranks import RankGroup
    from radixkv.core import commands
    from radixkv.core.guard import Guard
    from radixkv.engine.scheduler.worker import Worker

    sent, worker = [], Worker.__new__(Worker)
    worker.manager, worker._guard = SimpleNamespace(settle=lambda _: 1 / 0), Guard("test")
    worker._place, worker._sender = SimpleNamespace(ranks=RankGroup()), SimpleNamespace(send=sent.append)
    worker._reporter = SimpleNamespace(send_changes=lambda: None)
    worker.run_command(commands.encode(commands.Check()), 7)
    assert sent[0].results == [
        {"error": "the scheduler failed with ZeroDivisionError; see its log", "status": 500}
    ]


@pytest.mark.skipif(has_gpu(), reason="it needs the CPU's copies, which always end late")
def test_a_lone_prefill_waits_for_the_pages_that_a_paired_request_is_loading(tmp_path):
    script = Path(__file__).with_name("paired_load.py")
    output = subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True)
    assert output.splitlines()[-2:] == ["without the patch [-9.0]", "with the patch [1.0]"]
