"""Generated conversations in the shape of each API, and chat templates with the habits of real ones."""

import json
import random
from dataclasses import dataclass

from radixkv.core.chat_apis import CHAT, MESSAGES, RESPONSES
from tests.prompts.chat_model import words

_TOOLS = "{% for tool in tools or [] %}\n{{ tool | tojson }}{% endfor %}"
_CALLS = """{% for call in m.tool_calls or [] %}\
<call>{{ call.function.name }} {{ call.function.arguments | tojson }}</call>{% endfor %}"""
_TURN = "<|start|>{{ m.role }}\n{{ m.content }}" + _CALLS + "<|end|>\n"
_PARTS = """{% if m.content is string %}{{ m.content }}{% else %}\
{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}"""
_ASK = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
_FIRST = "{% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}"

TEMPLATES = {
    "refuses": f"<|start|>system{_TOOLS}\n{_FIRST}<|end|>\n"
    + "{% for m in messages %}{% if m.role == 'developer' or (m.role == 'system' and not loop.first) %}"
    + "{{ raise_exception('a system message must come first') }}{% elif m.role != 'system' %}"
    + f"{_TURN}{{% endif %}}{{% endfor %}}{_ASK}",
    "gathers": "{% for m in messages if m.role == 'system' %}{{ m.content }}\n\n{% endfor %}"
    + f"{_TOOLS}{{% for m in messages if m.role not in ('system', 'developer') %}}"
    + f"{_TURN}{{% endfor %}}{_ASK}",
    "drops, and alternates": f"{_TOOLS}{_FIRST}{{% set seen = namespace(role='') %}}"
    + "{% for m in messages if m.role not in ('system', 'developer') %}"
    + "{% if m.role == 'user' == seen.role %}{{ raise_exception('roles must alternate') }}{% endif %}"
    + f"{{% set seen.role = m.role %}}{_TURN}{{% endfor %}}{_ASK}",
    "takes parts, and no developer": f"{_TOOLS}{{% for m in messages if m.role != 'developer' %}}"
    + _TURN.replace("{{ m.content }}", _PARTS)
    + f"{{% endfor %}}{_ASK}",
    "prints every role": f"{_TOOLS}{{% for m in messages %}}{_TURN}{{% endfor %}}{_ASK}",
}
SCHEMA = {"type": "object", "properties": {"name": {"type": "varchar"}}}  # SGLang respells this type
TOOLS = [{"name": name, "description": words(name, 12)} for name in ("look", "move", "finish")]


@dataclass
class Said:
    """`role` is system, developer, user, assistant, call or result. Each text begins with a unique word."""

    role: str
    texts: list[str]


def conversation(seed, rounds=3):
    """Yields a growing conversation at each point where a client would send it."""
    pick, said = random.Random(seed), []

    def add(role, parts=None):
        count = parts or pick.choice((1, 1, 2))
        texts = [f"x{len(said)}y{n}z {words(f'{seed} {len(said)} {n}', 12)}" for n in range(count)]
        said.append(Said(role, texts))

    def notes(*counts):
        for _ in range(pick.choice(counts)):
            add(pick.choice(("system", "developer")))

    notes(0, 1, 1, 2)
    add("user")
    for _ in range(rounds):
        notes(0, 1, 2)
        yield list(said)
        calls = pick.random() < 0.5
        add("call" if calls else "assistant", 1)
        notes(0, 0, 1)
        add("result" if calls else "user")
    yield said


def body(route, said, choice=None, nonce=None):
    """`choice` is "none" or a tool's name. With a `nonce`, the first text gets a billing line."""
    if nonce:
        line = f"x-anthropic-billing-header: cch={nonce};\n"
        said = [Said(said[0].role, [line + said[0].texts[0], *said[0].texts[1:]]), *said[1:]]
    return {"model": "default"} | {CHAT: _chat, MESSAGES: _messages, RESPONSES: _responses}[route](
        said, choice
    )


def _content(turn, kind="text"):
    return turn.texts[0] if len(turn.texts) == 1 else [{"type": kind, "text": text} for text in turn.texts]


def _function(turn):
    return {"name": "look", "arguments": json.dumps({"name": turn.texts[0]})}


def _chat(said, choice):
    def message(turn):
        if turn.role == "call":
            call = {"id": "c", "type": "function", "function": _function(turn)}
            return {"role": "assistant", "content": None, "tool_calls": [call]}
        if turn.role == "result":
            return {"role": "tool", "tool_call_id": "c", "content": _content(turn)}
        return {"role": turn.role, "content": _content(turn)}

    return {
        "messages": list(map(message, said)),
        "tools": [{"type": "function", "function": {"parameters": SCHEMA, **tool}} for tool in TOOLS],
        "tool_choice": choice
        if choice in (None, "none")
        else {"type": "function", "function": {"name": choice}},
        "max_tokens": 1,
    }


def _messages(said, choice):
    def message(turn):
        if turn.role == "call":
            call = {"type": "tool_use", "id": "c", "name": "look", "input": {"name": turn.texts[0]}}
            return {"role": "assistant", "content": [call]}
        if turn.role == "result":
            result = {"type": "tool_result", "tool_use_id": "c", "content": _content(turn)}
            return {"role": "user", "content": [result]}
        return {"role": "system" if turn.role == "developer" else turn.role, "content": _content(turn)}

    top = said[0].role == "system"
    chosen = {"type": choice or "auto"} if choice in (None, "none") else {"type": "tool", "name": choice}
    return {
        "system": _content(said[0]) if top else None,
        "messages": list(map(message, said[top:])),
        "tools": [{**tool, "input_schema": SCHEMA} for tool in TOOLS],
        "tool_choice": chosen,
        "max_tokens": 1,
    }


def _responses(said, choice):
    def item(turn):
        if turn.role == "call":
            return {"type": "function_call", "call_id": "c", **_function(turn)}
        if turn.role == "result":
            return {"type": "function_call_output", "call_id": "c", "output": " ".join(turn.texts)}
        return {"role": turn.role, "content": _content(turn, "input_text")}

    top = said[0].role == "system"
    return {
        "instructions": " ".join(said[0].texts) if top else None,
        "input": list(map(item, said[top:])),
        "tools": [{"type": "function", **tool, "parameters": {"type": "object"}} for tool in TOOLS],
        "tool_choice": choice or "auto" if choice in (None, "none") else {"type": "function", "name": choice},
        "max_output_tokens": 3,
    }
