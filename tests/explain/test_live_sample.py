"""The sample of live requests: its bounds, and whose text it shows."""

import asyncio
import json
import tracemalloc

import pytest

import radixkv
from radixkv.core.chat_apis import CHAT
from radixkv.explain import live
from radixkv.explain.live import LiveSample, Sender
from radixkv.traces.request_tokens import EstimatingTokenizer
from tests.explain.test_causes import RULES, chat, sentences, tool

ACME, OTHER = Sender("acme", "acme", False), Sender("other", "other", False)


def stamped(minute, topic="ships"):
    return json.dumps(chat(f"At 09:{minute:02}. {RULES}", (topic,))).encode()


def sampled(requests, size_bytes=1 << 20, *, at_once=False, then=lambda sample: None):
    """A sample that has compared the requests, which came one after another or all at once."""

    async def play():
        sample = LiveSample(size_bytes, EstimatingTokenizer(), 16)
        running = asyncio.create_task(sample.run())

        async def rest():
            while sample.report(with_text=False)["waiting"]:
                assert not running.done()
                await asyncio.sleep(0.001)

        for sender, body in requests:
            sample.offer(sender, CHAT, body)
            if not at_once:
                await rest()
        then(sample)
        await rest()
        running.cancel()
        return sample

    return asyncio.run(play())


def causes(sample):
    tenants = sample.report(with_text=True)["tenants"]
    return {entry["tenant"]: [found["cause"] for found in entry["findings"]] for entry in tenants}


def test_tenants_are_never_compared_with_each_other_and_bad_bodies_are_passed_over():
    requests = [(ACME, stamped(1)), (OTHER, stamped(2)), (ACME, b"{"), (ACME, b"[1]"), (ACME, stamped(3))]
    assert causes(sampled(requests)) == {"acme": ["timestamp"], "other": []}


def test_a_memory_only_request_is_counted_and_never_quoted():
    private = ACME._replace(memory_only=True)
    requests = [(private, stamped(1)), (private, stamped(2)), (ACME, stamped(30)), (ACME, stamped(31))]
    report = sampled(requests).report(with_text=True)
    assert report["tenants"][0]["findings"][0]["requests"] == 2
    assert "09:31" in json.dumps(report)
    assert "09:0" not in json.dumps(report)


@pytest.mark.parametrize(("namespace", "left"), [("acme", {"other": ["timestamp"]}), (None, {})])
@pytest.mark.parametrize("at_once", [False, True])
def test_erasing_takes_a_namespaces_findings_and_its_waiting_requests(namespace, left, at_once):
    requests = [(sender, stamped(minute)) for minute in (1, 2) for sender in (ACME, OTHER)]
    assert causes(sampled(requests, at_once=at_once, then=lambda sample: sample.erase(namespace))) == left


def test_memory_stays_within_the_size_and_a_flood_does_not_push_out_a_quiet_tenant():
    def flood():
        yield ACME, stamped(1)
        for number in range(16):
            tools = [tool(f"t{number}n{n}", a={"type": "string"}, b={"type": "integer"}) for n in range(20)]
            yield OTHER, json.dumps(chat(sentences(number, 60), (f"t{number}",), tools=tools)).encode()
        yield ACME, stamped(2)

    size_bytes = 1 << 18
    tracemalloc.start()
    try:
        sample = sampled(flood(), size_bytes)
        ours = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(True, f"{radixkv.__path__[0]}/*")]
        )
    finally:
        tracemalloc.stop()
    assert size_bytes / 8 < sum(trace.size for trace in ours.traces) < size_bytes
    assert causes(sample)["acme"] == ["timestamp"]


def test_a_burst_beyond_the_queue_is_left_out_and_fewer_conversations_are_followed(monkeypatch):
    monkeypatch.setattr(live, "_BURST_S", 0.0)
    monkeypatch.setattr(live, "_CPU_SHARE", 0.9)
    requests = [(ACME, stamped(1, f"topic{number}")) for number in range(100)]
    report = sampled(requests, 1 << 17, at_once=True).report(with_text=False)
    assert 0 < report["tenants"][0]["requests"] <= (1 << 14) // len(stamped(1))
    assert report["followed_share"] < 1


def test_replicas_findings_add_up():
    (entry,) = sampled([(ACME, stamped(1)), (ACME, stamped(2))]).report(with_text=False)["tenants"]
    (both,) = live.merged([entry, entry])
    assert (both["requests"], both["avoidable_tokens"]) == (4, 2 * entry["avoidable_tokens"])
    assert both["findings"] == [
        entry["findings"][0] | {"requests": 2, "avoidable_tokens": both["avoidable_tokens"]}
    ]
