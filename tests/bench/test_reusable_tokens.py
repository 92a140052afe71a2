"""How much of a repeated prompt the demo, the self-test and the GPU checks expect to hit."""

from types import SimpleNamespace

import pytest

from radixkv.harness.walk import reusable_tokens


@pytest.mark.parametrize(
    ("block", "grid", "lookahead", "prompt", "expected"),
    [
        (16, 0, 0, 257, 256),
        (16, 0, 0, 256, 240),  # the last token is always computed
        (16, 0, 1, 257, 240),
        (16, 0, 1, 258, 256),
        (64, 0, 0, 147, 128),
        (16, 64, 0, 243, 192),
        (16, 64, 0, 259, 192),  # a state at 256 would have taken in the template's last tokens
        (16, 64, 0, 268, 256),
    ],
)
def test_a_repeat_hits_whole_blocks_up_to_a_resume_point(block, grid, lookahead, prompt, expected):
    engine = {"block_size": block, "point_grid_tokens": grid, "lookahead_tokens": lookahead}
    engine["point_bytes"] = 1000 if grid else 0
    assert reusable_tokens(SimpleNamespace(stats=lambda: {"engine": engine}), prompt) == expected
