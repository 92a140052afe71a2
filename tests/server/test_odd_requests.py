"""No request ends the server or gets a 500, whatever its fields hold.

For a longer run: `ODD_ROUNDS=20 ODD_SEED=1 pytest tests/server/test_odd_requests.py`. `ODD_MODE=shadow` tries
shadow mode, and `ODD_MODEL=images` a model that takes images.
"""

import json
import os
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from radixkv.harness import media
from radixkv.harness.seeded import VOCABULARY
from radixkv.server.fields import RULES
from radixkv.server.limits import PROMPT_ROUTES
from tests.server.odd_values import PLAIN, Drawer, Places, body_type, declared_fields, fields_of

pytestmark = pytest.mark.smoke

SEED, ROUNDS = int(os.environ.get("ODD_SEED", "0")), int(os.environ.get("ODD_ROUNDS", "1"))
# These embed or transcribe, and SGLang refuses them for a model that generates text.
OTHER_KINDS_OF_MODEL = {"/encode", "/classify", "/v1/embeddings", "/v1/classify", "/v2/embed"}
SERVER_ERROR = re.compile(
    r'"(?:code|status_code)": ?"?5\d\d|"(?:api_error|server_error|InternalServerError)"'
)


@pytest.fixture(scope="module")
def server(serve_module, chat_flags):
    # The short context ends the answers of requests that set no limit.
    cache, flags = (
        {"mode": os.environ.get("ODD_MODE", "prod")},
        {"context-length": 256, "served-model-name": "default"},
    )
    if os.environ.get("ODD_MODEL") == "images":
        return serve_module(cache, sglang=flags, model=media.model(), env={"OMP_NUM_THREADS": "1"})
    return serve_module(cache, sglang=chat_flags | flags)


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    folder = tmp_path_factory.mktemp("places")
    (folder / "broken.png").write_text("not an image")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as mock:
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        roots = (f"http://127.0.0.1:{mock.server_port}", str(folder), folder.as_uri())
        strings = [f"{root}/{name}" for root in roots for name in ("broken.png", "missing.png", "")]
        yield Places(mock.server_port, [*strings, "data:image/png;base64,AAAA", "data:", media.grey(56, 56)])
        mock.shutdown()


def fault(server, path, body):
    """What is wrong with the answer to a request, if anything."""
    try:
        reply = server.http.post(path, json=body, timeout=120)
    except httpx.TransportError as error:
        return f"{path} {json.dumps(body)}: {error!r}"
    if reply.status_code >= 500 or (reply.is_success and SERVER_ERROR.search(reply.text)):
        return f"{path} {json.dumps(body)}: {reply.status_code} {reply.text[-300:]}"
    return None


def test_every_field_that_this_release_declares_has_a_rule():
    names = {
        keys[-1]
        for path in PROMPT_ROUTES
        for keys in declared_fields(path)
        if "session_params" not in keys[:-1]
    }
    assert len(names) > 150
    assert names - RULES.keys() == set(), "class these in radixkv/server/fields.py"


def test_every_route_that_takes_a_prompt_is_checked():
    from sglang.srt.entrypoints.http_server import app

    posts = {route.path for route in app.routes if getattr(route, "body_field", None)}
    words = {"text", "prompt", "messages", "input", "instances", "query", "questions", "tokens"}
    taking = {path for path in posts if words & fields_of(body_type(path)).keys()}
    parsers = {"/parse_function_call", "/separate_reasoning"}
    assert taking - OTHER_KINDS_OF_MODEL - parsers == set(PROMPT_ROUTES) == set(PLAIN)


@pytest.mark.server
def test_the_plain_requests_are_served(server):
    # The last three need a model that was trained for them, or its tokenizer.
    needs_more = {"/v1/rerank", "/v1/decisions", "/v1/systemone"}
    replies = {path: server.http.post(path, json=PLAIN[path]) for path in PLAIN.keys() - needs_more}
    assert {path: reply.text for path, reply in replies.items() if not reply.is_success} == {}


@pytest.mark.server
def test_odd_values_in_every_field_get_an_answer_or_a_refusal(server, places):
    drawer, faults = Drawer(random.Random(SEED), places), []
    for _ in range(ROUNDS):
        for path in PROMPT_ROUTES:
            with ThreadPoolExecutor(4) as clients:  # so that odd requests share batches
                faults += filter(None, clients.map(partial(fault, server, path), drawer.requests(path)))
            assert server.running, "\n".join([*faults[:12], server.log()[-3000:]])
    assert not faults, "\n".join(faults[:40])
    assert len(server.generate([5, 6, 7]).tokens) == 4
    assert server.stats()["engine"]["observer_errors"] == 0


def sampling(**parameters):
    return {"sampling_params": {"max_new_tokens": 4} | parameters}


@pytest.mark.server
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (sampling(ebnf="root ::= root"), "allows no token"),
        (sampling(json_schema=json.dumps({"type": "string", "pattern": "(" * 50_000})), "1,000 groups"),
        (sampling(logit_bias={"5": 1e39}), "logit_bias"),
        (sampling(repetition_penalty=1e-45), "repetition_penalty"),
        (sampling(min_new_tokens=2, stop_token_ids=list(range(VOCABULARY))), "stop_token_ids"),
        ({"return_logprob": True, "top_logprobs_num": [1]}, "top_logprobs"),
        ({"input_ids": [], "session_params": {"offset": 1}}, "empty"),
        ({"text": "river " * 2_000_000}, "maximum context length"),
    ],
)
def test_a_refusal_names_its_cause(server, fields, cause, stream):
    reply = server.http.post("/generate", json=PLAIN["/generate"] | fields | {"stream": stream})
    assert cause in reply.text
    assert reply.status_code == 400 or (stream and '"code":400' in reply.text)


@pytest.mark.server
def test_a_grammar_that_ends_before_the_least_number_of_tokens_ends_the_answer(server):
    body = PLAIN["/generate"] | sampling(regex="a", min_new_tokens=4)
    assert server.post("/generate", body)["text"] == "a"


@pytest.mark.server
@pytest.mark.parametrize(
    "fields",
    [
        sampling(stop=["a"] * 32, stop_regex=r"\d+\.", logit_bias={"5": -1e9}, top_k=2**31 - 1, n=3),
        sampling(temperature=100, sampling_seed=-(2**63), stop_token_ids=[10**6]),
        {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 500, "priority": 2**40},
        {"lora_id": "x", "token_indices_to_pool": [99], "received_time": 1e300},
    ],
)
def test_unusual_values_that_do_no_harm_are_served(server, fields):
    assert server.post("/generate", PLAIN["/generate"] | fields)


@pytest.mark.server
def test_a_request_with_a_seed_is_sampled(server):
    body = PLAIN["/generate"] | sampling(sampling_seed=7, top_p=0.9, ignore_eos=True)
    assert len(server.post("/generate", body)["output_ids"]) == 4


@pytest.mark.server
@pytest.mark.parametrize("path", ["/v1/cachedContents", "/encode"])
def test_a_long_text_is_refused_untokenised_on_routes_that_do_not_generate(server, path):
    reply = server.http.post(path, json={"text": "river " * 100_000})
    assert (reply.status_code, "at over 524,288 characters" in reply.text) == (400, True)


@pytest.mark.server
@pytest.mark.parametrize("fields", [{"min_p": "nan"}, {"max_output_tokens": 4000}])
def test_a_responses_stream_does_not_call_a_refusal_the_servers_error(server, fields):
    reply = server.http.post("/v1/responses", json=PLAIN["/v1/responses"] | fields | {"stream": True})
    assert reply.status_code == 400 or '"code":"invalid_prompt"' in reply.text


@pytest.mark.server
def test_an_ollama_stream_is_refused_before_it_starts(server):
    body = PLAIN["/api/chat"] | {"stream": True, "options": {"top_k": "many"}}
    reply = server.http.post("/api/chat", json=body)
    assert (reply.status_code, "top_k" in reply.text) == (400, True)
