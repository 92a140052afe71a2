"""Limits on open requests and on tokens a minute, by a clock that the test moves."""

from dataclasses import dataclass

import pytest

from radixkv.config.tenants import Tenant
from radixkv.tenancy.limits import Limiter, Work


@dataclass(eq=False)
class Request:
    work: Work


class Door:
    def __init__(self, **limits):
        self.now_s = 1000.0
        self.limiter = Limiter(lambda: self.now_s)
        self.tenant = Tenant(api_keys=["k"], namespace="a", **limits)

    def refusal(self, name="a"):
        return self.limiter.refusal(name, self.tenant)

    def begin(self, work, name="a"):
        """Returns the request, or None if it is refused."""
        if self.refusal(name):
            return None
        self.limiter.begin(name, request := Request(work))
        return request

    def serve(self, work):
        if request := self.begin(work):
            self.limiter.end("a", request)
        return request is not None


def test_each_tenant_has_its_own_places():
    door = Door(concurrent_requests=2)
    first, second, third = (door.begin(Work()) for _ in range(3))
    assert (bool(first), bool(second), third) == (True, True, None)
    assert door.begin(Work(), "b")
    for _ in range(2):  # ending it twice frees one place
        door.limiter.end("a", first)
    assert [bool(door.begin(Work())) for _ in range(2)] == [True, False]
    assert door.limiter.figures()["concurrency_refusals_total"] == {"a": 2}


@pytest.mark.parametrize(("cached", "served"), [(0, 66), (900, 660)])
def test_a_tenant_whose_prompts_hit_gets_more_through(cached, served):
    door, count = Door(tokens_per_minute=6000), 0
    for _ in range(6000):  # ten minutes, and the minute that the bucket starts with
        count += door.serve(Work(1000 - cached, cached))
        door.now_s += 0.1
    assert count == pytest.approx(served, abs=1)


def test_retry_after_is_when_the_debt_is_paid():
    door = Door(tokens_per_minute=600)
    assert door.serve(Work(800, output_tokens=105))  # a request above the limit is served, and then paid for
    assert door.refusal().retry_after_s == 31
    door.now_s += 30
    assert door.refusal().retry_after_s == 1
    door.now_s += 1
    assert door.refusal() is None


def test_a_burst_is_held_to_the_limit_before_any_of_it_has_run():
    door = Door(tokens_per_minute=3000)
    admitted = [request for _ in range(50) if (request := door.begin(Work(waiting_tokens=1000)))]
    assert len(admitted) == 3
    assert door.refusal().retry_after_s == 1  # they may yet hit
    for request in admitted:
        request.work = Work(10, 990)
        door.limiter.end("a", request)
    assert sum(bool(door.begin(Work(waiting_tokens=1000))) for _ in range(50)) == 6


def test_a_long_stream_pays_as_it_goes_and_a_refused_prompt_pays_nothing():
    door = Door(tokens_per_minute=600)
    assert door.serve(Work(waiting_tokens=10**6))
    stream = door.begin(Work(10))
    assert door.refusal() is None
    stream.work = Work(10, output_tokens=700)
    assert door.refusal().retry_after_s == 12


def test_a_new_limit_counts_from_when_it_is_set():
    door = Door()
    assert door.serve(Work(10**6))
    door.tenant = door.tenant.model_copy(update={"tokens_per_minute": 60})
    assert [door.serve(Work(100)) for _ in range(2)] == [True, False]
