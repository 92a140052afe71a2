"""The order in which a real scheduler takes waiting requests."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.live import assert_at_rest, bearer, fresh_ids, same_answer
from tests.waiting import eventually

pytestmark = [pytest.mark.server, pytest.mark.smoke]

SLOTS = 2


@pytest.fixture(scope="module")
def server(serve_module):
    flags = {"admin-api-key": "admin", "max-running-requests": SLOTS, "chunked-prefill-size": 64}
    tenants = {name: {"api-keys": [name]} for name in ("flood", "quiet")}
    return serve_module({"gpu": {"size": "3072 tokens"}}, sglang=flags, tenants=tenants)


def ask(server, prompts, tenant="admin", new_tokens=1, **fields):
    sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": prompts, "sampling_params": sampling, **fields}
    server.http.post("/generate", json=body, headers=bearer(tenant)).raise_for_status()


def load(server):
    (group,) = server.get("/v1/loads")["loads"]
    return group["num_running_reqs"], group["num_waiting_reqs"]


@contextmanager
def all_slots_taken(server):
    """Yields a function that queues prompts. All of them have been answered on leaving."""
    with ThreadPoolExecutor(32) as pool:
        rids = [f"blocker-{slot}" for slot in range(SLOTS)]
        pool.submit(ask, server, [fresh_ids(4) for _ in rids], new_tokens=1400, rid=rids)
        eventually(lambda: load(server)[0] == SLOTS)

        def queue(prompts, tenant="admin"):
            waiting = load(server)[1] + len(prompts)
            for prompt in prompts:
                pool.submit(ask, server, prompt, tenant)
            eventually(lambda: load(server)[1] == waiting)

        yield queue
        for rid in rids:
            server.post("/abort_request", {"rid": rid})


def first_tokens(server, lengths):
    """The lengths of the latest prompts that have these lengths, in the order of their first tokens."""

    def latest():
        lines = [line for line in server.decisions() if line["prompt_tokens"] in lengths]
        return len(lines) >= len(lengths) and lines[-len(lengths) :]

    lines = sorted(eventually(latest), key=lambda line: line["time"] + line["ttft_ms"] / 1000)
    return [line["prompt_tokens"] for line in lines]


def test_the_least_uncached_work_goes_first_counting_what_the_disk_holds(server):
    on_disk = fresh_ids(800)
    ask(server, [on_disk])
    server.evict("host-memory")
    with all_slots_taken(server) as queue:
        queue([fresh_ids(1000), fresh_ids(500)])
        queue([on_disk + fresh_ids(70)])
        eventually(lambda: len(server.digest(on_disk)["host-memory"]) == 50)
    assert first_tokens(server, [1000, 500, 870]) == [870, 500, 1000]


def test_a_quiet_tenant_goes_ahead_of_a_flood_of_shorter_and_older_requests(server):
    with all_slots_taken(server) as queue:
        queue([fresh_ids(64) for _ in range(12)], "flood")
        queue([fresh_ids(128)], "quiet")
    assert first_tokens(server, [64] * 12 + [128]).index(128) <= 3


def test_a_short_request_runs_between_the_chunks_of_a_long_one_and_both_answers_are_right(server):
    def overtakes(length):
        long, short = fresh_ids(length), fresh_ids(length - 2480)
        with ThreadPoolExecutor() as pool:
            slow = pool.submit(server.generate, long)
            eventually(lambda: slow.done() or server.get("/v1/loads")["loads"][0]["num_used_tokens"] > 64)
            quick = server.generate(short)
        if first_tokens(server, [len(long), len(short)])[0] == len(long):  # a busy machine sent it too late
            return False
        server.flush()
        assert same_answer(quick, server.generate(short))
        assert same_answer(slow.result(), server.generate(long))
        return True

    assert any(map(overtakes, range(2500, 2505)))
    assert_at_rest(server)
