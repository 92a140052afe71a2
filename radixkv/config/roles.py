"""Prefill and decode on separate replicas: how a router introduces the two to each other.

Both get the same request, untouched, with the same pairing header. The prefill replica computes the prompt
and sends its KV across; the decode replica answers.
"""

import re
import secrets
from typing import NamedTuple, TypedDict

from radixkv.config import Settings

PAIR_HEADER = "x-radixkv-pair"
# A prefill replica is trusted with the decode replica's KV, so only the admin may name one.
KEY_HEADER = "x-radixkv-pair-key"
HEADERS = (PAIR_HEADER, KEY_HEADER)

DEFAULT_BOOTSTRAP_PORT = 8998  # SGLang's
# A prefill holds up every running answer on a decode replica, so it takes only short ones.
MOST_TOKENS_ALONE = 256
_LEAST_SHARE_ALONE = 0.75


class Pair(NamedTuple):
    nonce: str
    bootstrap_port: int
    prefill_host: str


class RoleDescription(TypedDict):
    role: str | None
    bootstrap_port: int | None


def role(settings: Settings) -> str | None:
    mode = str(settings.sglang.get("disaggregation-mode")).lower()
    return mode if mode in ("prefill", "decode") else None


def describe(settings: Settings) -> RoleDescription:
    port = settings.sglang.get("disaggregation-bootstrap-port") or DEFAULT_BOOTSTRAP_PORT
    return {"role": role(settings), "bootstrap_port": int(str(port)) if role(settings) == "prefill" else None}


def needs_prefill(prompt_tokens: int, decode_held_tokens: int) -> bool:
    """If not, the request goes to the decode replica alone, with no pairing header."""
    nearly_all = decode_held_tokens > 0 and decode_held_tokens >= _LEAST_SHARE_ALONE * prompt_tokens
    return not nearly_all or prompt_tokens - decode_held_tokens > MOST_TOKENS_ALONE


def paired_headers(prefill_host: str, bootstrap_port: int, admin_key: str | None = None) -> dict[str, str]:
    """For one attempt at one request, to both replicas."""
    pair = {PAIR_HEADER: f"{secrets.token_hex(16)} {bootstrap_port} {prefill_host}"}
    return pair | ({KEY_HEADER: admin_key} if admin_key else {})


def read_pair(header: str) -> Pair:
    """Raises ValueError."""
    found = re.fullmatch(r"(\w{1,64}) +([1-9][0-9]{0,4}) +([\w.:-]{1,253})", header.strip(), re.ASCII)
    if not found or int(found[2]) > 65535:
        raise ValueError(f"{PAIR_HEADER} must be a nonce, the prefill replica's bootstrap port and its host")
    return Pair(found[1], int(found[2]), found[3])
