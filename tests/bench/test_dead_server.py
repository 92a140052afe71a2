"""A server that dies during a comparison costs one run, and not the others."""

import pytest

from radixkv.bench.serve import contenders, stand_in
from radixkv.bench.serve.experiments import Bench, asks_of, strangers
from radixkv.bench.serve.workloads import Scale

pytestmark = pytest.mark.server


def test_it_is_named_and_started_again(tmp_path, monkeypatch):
    scale = Scale(8, 128, 1, 4096, 8192)
    settings = contenders.settings_of(["sglang"], scale, 0, [], [])
    base = stand_in.settings(scale, {}, tmp_path / "weights")
    with contenders.start(settings, base, tmp_path, at_once=True) as (peer,):
        bench = Bench([peer], scale, 0, 1, lambda _: None)
        asks = asks_of(strangers(8, 128, 1), peer)
        with monkeypatch.context() as patch:
            patch.setattr(peer, "reset", peer.server.kill)
            lost, run = bench.measure(peer, asks)
        assert all(sample.error for sample in lost)
        assert (run["requests_per_s"], run["disk_written_bytes"]) == (0, None)
        assert [note.split(":")[0] for note in bench.notes] == ["sglang died in a run, and was started again"]
        assert not any(sample.error for sample in bench.measure(peer, asks)[0])
