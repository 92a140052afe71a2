"""The CPU's attention, states, copies and streams, against plain torch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from radixkv.engine.cpu import streams
from radixkv.engine.cpu.attention import attend
from radixkv.engine.cpu.copies import copy_rows
from radixkv.engine.cpu.recurrent import delta_rule

quick = settings(max_examples=50, derandomize=True, deadline=None, database=None)


@quick
@given(total=st.integers(1, 40), new=st.integers(1, 40), groups=st.sampled_from([1, 3]))
def test_attending_the_new_rows_equals_the_tail_of_full_attention(total, new, groups):
    torch.manual_seed(total)
    new = min(new, total)
    query, keys, values = torch.randn(total, 2 * groups, 8), torch.randn(64, 2, 8), torch.randn(64, 2, 4)
    slots = torch.randperm(64)[:total]

    scores = torch.einsum("qhd,khd->hqk", query, keys[slots].repeat_interleave(groups, 1)) * 0.3
    scores += torch.full((total, total), -torch.inf).triu(1)
    full = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values[slots].repeat_interleave(groups, 1))

    torch.testing.assert_close(attend(query[-new:], keys, values, slots, 0.3), full[-new:])


@pytest.mark.parametrize("decay_width", [1, 8], ids=["by head", "by channel"])
@pytest.mark.parametrize("speed", [0.01, 30], ids=["slow decay", "fast decay"])
def test_the_chunked_delta_rule_equals_its_definition(decay_width, speed):
    torch.manual_seed(0)
    queries, keys = torch.nn.functional.normalize(torch.randn(2, 150, 2, 8), dim=-1)
    values, rates, start = torch.randn(150, 2, 4), torch.rand(150, 2), torch.randn(2, 4, 8)
    log_decay = -speed * torch.rand(150, 2, decay_width)
    states, expected = [start], []
    for query, key, value, decay, rate in zip(queries, keys, values, log_decay.exp(), rates, strict=True):
        faded = states[-1] * decay[:, None]
        error = value[..., None] - faded @ key[..., None]
        states.append(faded + rate[:, None, None] * error * key[:, None])
        expected.append((states[-1] @ query[..., None])[..., 0] / 8**0.5)

    state = start.clone()
    outputs, before_chunks = delta_rule(queries, keys, values, log_decay, rates, state)

    torch.testing.assert_close(outputs, torch.stack(expected), atol=1e-4, rtol=0)
    torch.testing.assert_close([*before_chunks, state], [*states[::64], states[-1]], atol=1e-4, rtol=0)


@quick
@given(to_pages=st.permutations(range(6)), from_pages=st.permutations(range(6)), pages=st.integers(0, 6))
def test_a_copy_moves_the_given_rows_and_no_others(to_pages, from_pages, pages):
    to_rows, from_rows = (
        torch.arange(24).view(6, 4)[order[:pages]].flatten() for order in (to_pages, from_pages)
    )
    source, target, expected = torch.rand(24, 3), torch.zeros(24, 2, 3), torch.zeros(24, 2, 3)
    expected[to_rows, 1] = source[from_rows]

    copy_rows([target[:, 1]], to_rows, [source], from_rows)

    assert torch.equal(target, expected)


def queue_late_copies(count):
    """Returns the target, and an event recorded after each row's copy."""
    stream, target, events = streams.Stream(), torch.zeros(count, 1), []
    stream.late = True
    with streams.StreamContext(stream):
        for row in torch.arange(count).split(1):
            copy_rows([target], row, [torch.ones(count, 1)], row)
            events.append(stream.record_event())
    return target[:, 0], events


def test_a_late_copy_lands_only_as_far_as_it_is_waited_for():
    target, events = queue_late_copies(3)
    assert target.tolist() == [0, 0, 0]
    streams.current_stream().wait_event(events[1])
    assert target.tolist() == [1, 1, 0]
    streams.synchronize()
    assert target.tolist() == [1, 1, 1]


def test_polling_fails_once_and_then_tells_the_truth():
    target, [event] = queue_late_copies(1)
    assert (event.query(), target.item()) == (False, 0)
    assert (event.query(), target.item()) == (True, 1)
