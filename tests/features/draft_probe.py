"""Watches a server's draft model. The target checks every token, so no answer shows what the draft lost.

The server loads this file as `sitecustomize`, from the folder in which it then writes.
"""

import json
import os
from pathlib import Path

FOLDER = Path(__file__).parent
STEPS, SABOTAGE = "steps.jsonl", "lose-the-drafts-kv"
HOST_POOL = "sglang.srt.mem_cache.pool_host.mha.MHATokenToKVPoolHost"

host_pools = []  # the target's is built first


def record(output, runner, batch, *_, **__):
    """Writes down the tokens that the target is given to verify, and a sample of each draft step's output."""
    if not runner.is_draft_worker and batch.forward_mode.is_target_verify():
        step = {"proposals": batch.input_ids.tolist()}
    elif runner.is_draft_worker and batch.forward_mode.name != "EXTEND":
        logits = output.logits_output.next_token_logits
        step = {
            "scores": (output.logits_output.hidden_states if logits is None else logits)[-1, :16].tolist()
        }
    else:
        return
    with (FOLDER / STEPS).open("a") as file:
        print(json.dumps(step), file=file)


def load(original, pool, *args, **options):
    """Skips the copies of the draft's KV from host memory while the file SABOTAGE exists."""
    is_the_drafts = options.get("is_draft") or pool is not host_pools[0]
    if not (is_the_drafts and (FOLDER / SABOTAGE).exists()):
        original(pool, *args, **options)


if "RADIXKV_RUNTIME" in os.environ:
    from radixkv.engine import plugin

    def register(ours=plugin.register):
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        ours()
        HookRegistry.register("sglang.srt.model_executor.model_runner.ModelRunner.forward", record)
        HookRegistry.register(f"{HOST_POOL}.__init__", lambda _, pool, *__, **___: host_pools.append(pool))
        HookRegistry.register(f"{HOST_POOL}.load_to_device_per_layer", load, HookType.AROUND)

    plugin.register = register
