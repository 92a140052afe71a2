"""The repairs that keep a growing conversation's prompt a prefix of the next: their names and switches."""

from radixkv.config.json_types import JsonObject
from radixkv.config.settings import KvCache

BILLING_HEADER, LATE_SYSTEM, TOOL_CHOICE = "billing_header", "late_system", "tool_choice"
ALL = frozenset({BILLING_HEADER, LATE_SYSTEM, TOOL_CHOICE})
INSTRUCTION_ROLES = ("system", "developer")


def chosen(cache: KvCache) -> frozenset[str]:
    """The repairs that these settings ask of prod."""
    switches = {
        BILLING_HEADER: not cache.keep_billing_header,
        LATE_SYSTEM: cache.repair_late_system,
        TOOL_CHOICE: cache.repair_tool_choice,
    }
    return frozenset(name for name, is_on in switches.items() if is_on)


def in_force(cache: KvCache) -> frozenset[str]:
    """The repairs that a server with these settings makes."""
    return chosen(cache) if cache.mode == "prod" else frozenset()


def tool_choice(body: JsonObject) -> str | None:
    """How a request of any API narrows its tools: "none", or a tool's name. None if it leaves them all."""
    choice = body.get("tool_choice")
    if not isinstance(choice, dict):
        return "none" if choice == "none" else None
    function = choice.get("function")
    name = function.get("name") if isinstance(function, dict) else choice.get("name")
    return "none" if choice.get("type") == "none" else str(name) if name else None


def may_change_template_input(body: JsonObject) -> bool:
    """A quick test that is false only if neither `late_system` nor `tool_choice` can apply."""
    turns = body.get("messages") or body.get("input")
    turns = turns if isinstance(turns, list) else []
    roles = [str(turn.get("role")).lower() if isinstance(turn, dict) else "" for turn in turns]
    if tool_choice(body) or body.get("previous_response_id"):
        return True
    return "developer" in roles or "system" in roles[1:]
