"""The calls that the tests of prompt caching make, through the vendors' own clients where there is one."""

from functools import cache as remembered

import anthropic
from google import genai

from tests.live import anthropic_client, bearer, fresh_ids, fresh_text

BLOCK, GPU, NVME = 16, 1024, 4096
SHORT, LONG = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}


def admin(server, method, path, body=None):
    return server.http.request(method, path, json=body)


def call(server, method, path, body=None, tenant="acme"):
    return server.http.request(method, path, json=body, headers=bearer(f"{tenant}-key"))


def invalidate(server, **scope):
    response = admin(server, "POST", "/radixkv/invalidate", scope)
    assert response.is_success, response.text
    return response.json()["removed"]


def figures(server):
    return admin(server, "GET", "/radixkv/stats").json()["prompt_cache"]


def marked(text, control=SHORT):
    return [{"type": "text", "text": text, "cache_control": control}]


def user(content):
    return {"role": "user", "content": content}


def message(server, system=anthropic.omit, messages=None, tenant="acme", **fields):
    """The usage, and the tokens that the engine really reused, by tier."""
    client = anthropic_client(server, f"{tenant}-key")
    fields = {"model": "m", "max_tokens": 1, "messages": messages or [user(fresh_text(20))]} | fields
    raw = client.messages.with_raw_response.create(system=system, **fields)
    return raw.parse().usage, server.decision(raw.headers["x-radixkv-request-id"])["tiers"]


def reused(server, system, **fields):
    return sum(message(server, system, **fields)[1].values())


@remembered  # a client closes its connections when it is collected
def _gemini(url, tenant, **headers):
    return genai.Client(api_key=f"{tenant}-key", http_options={"base_url": url, "headers": headers})


def gemini(server, tenant="acme", **headers):
    return _gemini(server.url, tenant, **headers)


def generate(server, ids, tenant="acme"):
    body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}}
    return call(server, "POST", "/generate", body, tenant).raise_for_status().json()["meta_info"]


def flood(server, tenant="acme"):
    """Each prompt comes twice, so that it is worth more than a prefix that came once."""
    for _ in range(NVME * 3 // 2 // 512):
        ids = fresh_ids(513, 256)
        generate(server, ids, tenant)
        generate(server, ids, tenant)


def state_bytes(server):
    return b"".join(
        file.read_bytes() for file in (server.folder / "state").glob("holds.*") if "shm" not in file.name
    )


def pins_computed(server):
    """Changes to pins take turns, and a flush's turn is taken as soon as the HTTP process hears of it."""
    figures(server)
    assert admin(server, "DELETE", "/radixkv/pins/none").status_code == 404
