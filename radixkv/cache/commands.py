"""Carries out what the HTTP process asks of the prod cache. Every rank runs each command at the same step."""

from msgspec.structs import replace

from radixkv.cache.base import GPU, HOST
from radixkv.cache.manager import CacheManager
from radixkv.cache.tenants import rules_for
from radixkv.core import commands
from radixkv.core.commands import Result, TokenPrefix
from radixkv.core.namespaces import number_of
from radixkv.core.scope import Selector, short_id, tenant_id
from radixkv.policy import Signals

_SETTLE_TIMEOUT_S = 10.0


def run(manager: CacheManager, command: commands.Command) -> Result:
    """Raises ValueError if the command makes no sense on this server."""
    match command:
        case commands.Tick():
            manager.advance(command.time_s)
            manager.poll()
        case commands.Answered():
            signals = Signals(command.stop, command.ended, command.returns_in_s, command.output_tokens)
            manager.answered(command.first_request_id, command.time_s, signals)
        case commands.PutHold():
            manager.hold(command.name, command.block_id, command.until_s, command.tier)
            manager.index.end_leases()
        case commands.ReleaseHold():
            manager.index.holds.release(command.name)
            manager.index.end_leases()
        case commands.Invalidate():
            _invalidate(manager, command)
        case commands.SetTenants():
            rules = rules_for(command.namespaces, manager.layout.block_tokens, manager.ranks.groups)
            manager.set_rules(rules, command.time_s)
        case commands.CountErasures():
            return _count_erasures(manager)
        case commands.ReportTiers():
            return {"tiers": _report_tiers(manager)}
        case commands.SwitchNvme():
            return _switch_nvme(manager, command.enabled)
        case commands.Evict():
            return _evict(manager, command.tier)
        case commands.Check():
            return _check(manager)
        case commands.Digest():
            manager.settle(_SETTLE_TIMEOUT_S)
            return {**manager.engine.checksums(manager.matched_path(TokenPrefix(command.input_ids)))}
    return {}


def _invalidate(manager: CacheManager, command: commands.Invalidate) -> None:
    namespace, layout = command.namespace, manager.layout
    tenant = None if namespace is None else number_of(namespace)
    if (prefix := command.prefix) is not None:
        if not layout.blocks_in(len(prefix.input_ids)):
            least = layout.block_tokens + layout.lookahead_tokens
            raise ValueError(f"a prefix needs at least one block of {least} tokens")
        adapter = short_id(manager.engine.adapter_digest(prefix.lora_id))
        extra_keys = command.extra_keys or {namespace or "": prefix.extra_key}
        manager.invalidate_prefixes(
            {
                Selector(tenant_id(name), adapter): replace(prefix, extra_key=k)
                for name, k in extra_keys.items()
            }
        )
    elif command.adapter is not None:
        digests = manager.engine.adapters_named(command.adapter)
        if not digests:
            raise ValueError("no adapter of that name is loaded, or has served a request since start-up")
        for digest in digests:
            manager.invalidate(Selector(tenant, short_id(digest)))
    else:
        manager.invalidate(Selector(tenant))


def _count_erasures(manager: CacheManager) -> Result:
    manager.poll()
    result: Result = {"pending": 0}
    for tier in manager.tiers:
        pending, error = tier.erasures
        result["pending"] += pending
        if pending and error:
            result["problem"] = f"the {tier.name} tier has not confirmed the deletion ({error})"
    # A deletion that was confirmed needs no record.
    if manager.unrecorded_purge and result["pending"]:
        result |= {"problem": manager.unrecorded_purge, "durable": False}
    return result


def _report_tiers(manager: CacheManager) -> Result:
    """Each configured tier's fill and counters, in tokens."""
    manager.poll()
    index, size = manager.index, manager.layout.block_tokens
    usage: Result = {}
    for name, leaves in zip(("gpu", "host-memory"), index.levels, strict=True):
        if name in manager.capacities:
            usage[name] = {
                "used_tokens": manager.engine.used_tokens(leaves.level),
                "evicted_tokens_total": index.evicted_tokens[leaves.level],
                "partitions": index.rules.partitions(leaves.shares.used, size),
            }
            if index.has_points:
                usage[name]["used_points"] = manager.engine.used_points(leaves.level)
    if manager.copier is not None:
        usage["gpu"]["eviction_waits_total"] = manager.copier.waits
    usage |= {name: {"state": "bypassed"} for name in ("nvme", "remote") if name in manager.capacities}
    for tier in manager.tiers:
        usage[tier.name] = tier.stats()
        if tier.is_local and manager.transfers is not None:
            usage[tier.name]["quarantined_tokens"] = manager.transfers.quarantine.tokens
    return usage


def _switch_nvme(manager: CacheManager, enabled: bool) -> Result:
    disk = next((tier for tier in manager.tiers if tier.is_local), None)
    if disk is None:
        raise ValueError("this server has no nvme tier")
    disk.set_enabled(enabled)
    return {"state": disk.stats()["state"]}


def _evict(manager: CacheManager, tier: str) -> Result:
    manager.settle(_SETTLE_TIMEOUT_S)
    engine, size = manager.engine, manager.layout.block_tokens
    # Without the host-memory tier, the host pool only stages blocks for the tiers below.
    levels = [GPU, HOST] if tier == "host-memory" or "host-memory" not in manager.capacities else [GPU]
    freed = [engine.evict(level, tokens // size) for level in levels if (tokens := engine.used_tokens(level))]
    return {"evicted_tokens": freed[-1] * size if freed else 0}


def _check(manager: CacheManager) -> Result:
    """Runs the invariant checkers. On an idle server nothing is locked, leaked or on its way."""
    manager.settle(1.0)
    transfers = manager.transfers
    result: Result = {"ok": True, "locked_tokens": 0, "leaked_tokens": 0}
    result["transfers"] = len(transfers.restorer) + len(transfers.writeback) if transfers else 0
    try:
        result |= manager.engine.check()
        manager.index.check()
        for tier in manager.tiers:
            tier.check()
    except AssertionError as error:
        result |= {"ok": False, "problem": str(error)}
    return result
