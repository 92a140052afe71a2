"""Lines up two requests, to tell changes to what was already sent from what is simply new."""

from dataclasses import dataclass, field, replace
from itertools import islice

import orjson

from radixkv.config.json_types import JsonObject
from radixkv.explain.text import REJOIN_CHARS, VOLATILE_KINDS, edits
from radixkv.traces.request_log import LoggedRequest, Message

_MAX_CHANGES = 50
_EXCERPT_CHARS = 90
_LONG_RUN_CHARS = 400  # this much equal text is worth reporting even between two conversations
_LEAST_OVERLAP_CHARS = 12  # of the turns that a trimmed conversation still shares with its last request
_INSTRUCTIONS = ("system", "developer", "prompt")


@dataclass(frozen=True)
class Difference:
    cause: str
    where: str
    before: str
    after: str

    def shortened(self) -> "Difference":
        where, before, after = (
            text if len(text) <= _EXCERPT_CHARS else text[: _EXCERPT_CHARS - 3] + "..."
            for text in (self.where, self.before, self.after)
        )
        return Difference(self.cause, where, before, after)


@dataclass
class _Evidence:
    """What follows the first change among a chat's turns. It tells an edit from another conversation."""

    changes_before: int
    old_chars_before: int
    end_before: tuple[int, int | None]
    is_last_turn: bool  # the change lies in the earlier request's last message, and the later one goes on
    equal_chars: int = 0
    changed_chars: int = 0
    longest_run_chars: int = 0
    equal_turns: int = 0
    equal_turn_chars: int = 0

    @property
    def is_one_conversation(self) -> bool:
        mostly_equal = self.equal_chars >= self.changed_chars or self.longest_run_chars >= _LONG_RUN_CHARS
        if mostly_equal and (self.equal_turns or self.is_last_turn):
            return True
        return self.equal_turns >= 2 and self.equal_turn_chars >= 2 * REJOIN_CHARS


@dataclass
class Alignment:
    """The changes between two requests. A difference counts only once old text follows it."""

    changes: list[Difference] = field(default_factory=list)
    old_chars: int = 0  # how much of the later request the earlier one also had
    end: tuple[int, int | None] = (0, 0)  # the message and character where that ends; None: all of it
    _pending: list[Difference] = field(default_factory=list)
    _run_chars: int = 0
    _evidence: _Evidence | None = None

    def reach_changed_turn(self, *, is_last_turn: bool) -> None:
        """Call before each difference that lies in a turn, and not in the instructions."""
        self._evidence = self._evidence or _Evidence(
            len(self.changes), self.old_chars, self.end, is_last_turn
        )

    def differ(self, change: Difference) -> None:
        self._pending.append(change)
        self._run_chars = 0
        if self._evidence and change.cause != "inserted_turns":
            self._evidence.changed_chars += len(change.after)

    def agree(self, chars: int, end: tuple[int, int | None], *, sure: bool = False) -> None:
        self._run_chars += chars
        if evidence := self._evidence:
            evidence.equal_chars += chars
            evidence.longest_run_chars = max(evidence.longest_run_chars, self._run_chars)
            evidence.equal_turns += end[1] is None
            evidence.equal_turn_chars += chars * (end[1] is None)
        if sure or not self._pending or self._run_chars >= REJOIN_CHARS:
            self.changes += self._pending
            self.old_chars += self._run_chars
            self.end, self._pending, self._run_chars = end, [], 0

    def conclude(self) -> "Alignment":
        """Takes back the changes among the turns if the two requests are separate conversations."""
        evidence = self._evidence
        if evidence is None or evidence.is_one_conversation:
            return self
        kept, later = self.changes[: evidence.changes_before], self.changes[evidence.changes_before :]
        is_volatile = bool(later) and later[0].cause in VOLATILE_KINDS
        if evidence.longest_run_chars >= _LONG_RUN_CHARS or (
            is_volatile and evidence.equal_chars >= evidence.changed_chars
        ):
            # They share a template, whose varying part comes too early.
            self.changes = kept + [
                replace(c, cause="edited_text") if c.cause == "edited_turn" else c for c in later
            ]
        else:
            self.changes, self.old_chars, self.end = kept, evidence.old_chars_before, evidence.end_before
        return self

    @property
    def exhausted(self) -> bool:
        return len(self.changes) + len(self._pending) >= _MAX_CHANGES


def _json(value: object, *, sort: bool = False) -> str:
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS if sort else 0).decode()


def turns(request: LoggedRequest) -> list[Message]:
    """A request's messages. A plain prompt counts as one."""
    return (
        [{"role": "prompt", "content": request.prompt}]
        if isinstance(request.prompt, str)
        else request.messages
    )


def align(earlier: LoggedRequest, later: LoggedRequest) -> Alignment:
    old = [*turns(earlier), earlier.reply] if earlier.reply and earlier.messages else turns(earlier)
    new = turns(later)
    old_keys, new_keys = [_json(turn) for turn in old], [_json(turn) for turn in new]
    result = Alignment()
    i = j = 0
    while i < len(old) and j < len(new) and not result.exhausted:
        where = f"messages[{j}] ({new[j]['role']})" if later.messages else "prompt"
        if old_keys[i] != new_keys[j] and new[j]["role"] not in _INSTRUCTIONS:
            result.reach_changed_turn(is_last_turn=i == len(turns(earlier)) - 1 and j < len(new) - 1)
        if old_keys[i] == new_keys[j]:
            result.agree(_size(new[j]), (j, None), sure=i == len(old) - 1 and i > 1)
        elif gap := _trimmed(old_keys[i:], new_keys[j:], new[j:]):
            result.differ(Difference("dropped_turns", where, old[i]["content"], ""))
            i += gap
            continue
        elif _moved(old_keys, i, new_keys, j, new[j]):
            gap = old_keys.index(new_keys[j], i) - i
            cause = "reordered_turns" if old_keys[i] in new_keys[j:] else "dropped_turns"
            result.differ(Difference(cause, where, old[i]["content"], ""))
            i += gap
            continue
        elif _moved(new_keys, j, old_keys, i, old[i]):
            gap = new_keys.index(old_keys[i], j) - j
            result.differ(
                Difference("inserted_turns", where, "", "\n".join(t["content"] for t in new[j : j + gap]))
            )
            j += gap
            continue
        else:
            _align_turn(result, old[i], new[j], j, where)
        i, j = i + 1, j + 1
    return result.conclude()


def _trimmed(old_keys: list[str], new_keys: list[str], new: list[Message]) -> int:
    """How many turns a client dropped from the front, if it kept the old ones' end and went on. Else 0."""
    for gap in range(max(len(old_keys) - len(new_keys) + 1, 1), len(old_keys)):
        kept = len(old_keys) - gap
        if old_keys[gap] == new_keys[0] and old_keys[gap:] == new_keys[:kept]:
            return gap if sum(map(_size, new[:kept])) >= _LEAST_OVERLAP_CHARS else 0
    return 0


def _size(turn: Message) -> int:
    return len(turn["content"]) + (len(_json(turn["tool_calls"])) if "tool_calls" in turn else 0)


def _moved(keys: list[str], at: int, others: list[str], other_at: int, turn: Message) -> bool:
    """Whether the other request's next turn, `turn`, comes later in this one. A short one may be chance."""
    if others[other_at] not in keys[at:]:
        return False
    found = keys.index(others[other_at], at)
    return _size(turn) >= REJOIN_CHARS or keys[found + 1 : found + 2] == others[other_at + 1 : other_at + 2]


def _align_turn(result: Alignment, old: Message, new: Message, index: int, where: str) -> None:
    ordinary = {"system": "edited_system", "developer": "edited_system", "prompt": "edited_text"}
    cause = ordinary.get(new["role"], "edited_turn")
    if old["role"] != new["role"]:
        result.differ(Difference(cause, where, old["content"], new["content"]))
        return
    for number, edit in enumerate(islice(edits(old["content"], new["content"]), _MAX_CHANGES)):
        if number == 0:
            result.agree(edit.start, (index, edit.start))
        result.differ(
            Difference(edit.kind or cause, f"{where}, character {edit.start}", edit.before, edit.after)
        )
        end = (index, edit.start + len(edit.after) + edit.rejoined_chars)
        # A clock or an id in the instructions is worth a word however little follows it.
        result.agree(edit.rejoined_chars, end, sure=bool(edit.kind) and cause == "edited_system")
    for key in sorted((old.keys() | new.keys()) - {"content"}):
        before, after = _json(old.get(key)), _json(new.get(key))
        if before != after:
            same = _json(old.get(key), sort=True) == _json(new.get(key), sort=True)
            result.differ(Difference("reordered_keys" if same else cause, f"{where}, {key}", before, after))


def tools_change(old: list[JsonObject], new: list[JsonObject]) -> Difference | None:
    was, now = ([str(tool["function"]["name"]) for tool in tools] for tools in (old, new))
    if was != now:
        cause = "reordered_tools" if sorted(was) == sorted(now) else "changed_tools"
        return Difference(cause, "tools", ", ".join(was), ", ".join(now))
    for index, (before, after) in enumerate(zip(old, new, strict=True)):
        if edit := next(edits(_json(before), _json(after)), None):
            same = _json(before, sort=True) == _json(after, sort=True)
            cause = "reordered_keys" if same else edit.kind or "changed_tools"
            return Difference(cause, f"tools[{index}] ({now[index]})", edit.before, edit.after)
    return None


def settings_change(cause: str, old: JsonObject, new: JsonObject) -> Difference | None:
    """Names the settings that differ, without their values, since a salt may be a secret."""
    keys = sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
    return Difference(cause, ", ".join(keys), "", "") if keys else None
