"""The stand-in for a modelled GPU: its times, its streams, and the turns of two tenants on it."""

import time

import pytest

from radixkv.engine.cpu import modelled, streams
from radixkv.engine.cuda import has_gpu


@pytest.mark.parametrize("tokens_each", [1, 32])
def test_the_times_match_the_measured_gpu_at_any_scale(tokens_each):
    gpu, tokens = modelled.Gpu(tokens_each), 16_384 // tokens_each
    load_s = gpu.transfer_s(tokens * modelled.STAND_IN_TOKEN_BYTES, modelled.PCIE_BYTES_PER_S)
    # docs/benchmarks.md has 508 ms for this prefill, and 67 ms for a load and a short prefill of 22 ms.
    assert modelled.SPEED * gpu.prefill_s([(0, tokens)]) == pytest.approx(0.508, rel=0.01)
    assert modelled.SPEED * load_s == pytest.approx(0.067 - 0.022, rel=0.01)
    halves = [(0, tokens // 2), (tokens // 2, tokens // 2)]
    assert gpu.prefill_s(halves) == pytest.approx(gpu.prefill_s([(0, tokens)]))


def test_a_copy_holds_up_only_those_who_wait_for_it(monkeypatch):
    now_s, slept_s = time.monotonic(), []
    monkeypatch.setattr(streams, "clock", clock := modelled.GpuClock())
    monkeypatch.setattr(modelled.time, "sleep", slept_s.append)
    out, back = streams.Stream(), streams.Stream()
    out.late = back.late = True
    out.due_s = now_s + 600
    try:
        event = out.record_event()
        back.wait_event(event)
        assert not any(each.query() for each in (event, event, back))
        assert not slept_s

        streams.current_stream().wait_stream(back)
        assert clock.now_s() == now_s + 600
        assert len(slept_s) == 1
        assert event.query()
    finally:
        out.due_s = back.due_s = 0.0


@pytest.mark.parametrize(("load_s", "waited_s"), [(400, 0), (900, 300)])
def test_a_load_counts_as_a_wait_only_where_it_outlasts_the_pass_beside_it(load_s, waited_s, monkeypatch):
    monkeypatch.setattr(modelled.time, "sleep", lambda _: None)
    clock = modelled.GpuClock()
    clock.end_idleness()
    started_s = clock.now_s()
    with clock.working(600, "prefill"):
        clock.wait_until(started_s + load_s, "copies")
    assert (clock.spent_s["prefill"], clock.spent_s["copies"]) == pytest.approx((600, waited_s), abs=1)


@pytest.mark.server
@pytest.mark.skipif(has_gpu(), reason="the stand-in runs on the CPU")
def test_two_tenants_take_turns_on_a_modelled_gpu(cli, tmp_path):
    sizes = ["--requests", 24, "--prompt-tokens", 1024, "--gpu-tokens", 16_384, "--new-tokens", 2]
    page = tmp_path / "page.html"
    result = cli("bench", "serve", "--modelled-gpu", "--only", "turns", *sizes, "--json", "--html", page)

    gpu = modelled.Gpu(result["modelled"]["tokens_each"])
    assert [run["contender"] for run in result["turns"]] == ["radixkv", "radixkv-fcfs"]
    for run in result["turns"]:
        assert run["alone"]["requests"] == run["quiet"]["requests"] == 2
        assert run["alone"]["first_token_ms"]["p50"] >= 900 * modelled.SPEED * gpu.prefill_s([(0, 256)])
        assert run["limit_ms"] == 2 * run["alone"]["first_token_ms"]["p95"] + run["chunk_ms"]
        assert run["modelled"]["prefill"] > 0 < run["modelled"]["decode"]
        assert (
            run["disk_written_bytes"] > modelled.STAND_IN_TOKEN_BYTES * run["flood"]["recomputed_tokens"] / 2
        )
    assert "Modelled on" in page.read_text()
    assert "flood (modelled)" in page.read_text()
