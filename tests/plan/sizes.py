"""Holds the sizes that are worked out from a model's config against the pools that SGLang has built."""

from radixkv.config import load
from radixkv.config.flags import server_flags
from radixkv.engine import cpu
from radixkv.engine.cuda import has_gpu
from radixkv.launch.model import layout


def assert_sized_as_built(server):
    """For a running server in prod or shadow mode."""
    settings, engine = load(server.folder / "config.yaml"), server.stats()["engine"]
    found = layout(settings, server_flags(settings, None if has_gpu() else cpu.FLAGS))
    assert found is not None, "the model's config cannot be sized"
    keys = ("bytes_per_token", "point_bytes", "point_grid_tokens", "lookahead_tokens")
    worked_out = (found.token_bytes, found.point_bytes, found.point_grid_tokens, found.lookahead_tokens)
    built = tuple(engine[key] for key in keys)
    assert worked_out == built, f"{keys} are {worked_out} by the config, and {built} in the engine"
