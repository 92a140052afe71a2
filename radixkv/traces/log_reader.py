"""A request log as the requests that reached a model. Other lines are skipped and counted."""

import re
from collections import OrderedDict
from collections.abc import Iterator

from radixkv.config.json_types import JsonObject
from radixkv.traces.lines import BadLine, Lines, Skipped, TraceError
from radixkv.traces.request_log import (
    PROMPT_KEYS,
    ROUTE_KEYS,
    WRAPPER_KEYS,
    LoggedRequest,
    body_of,
    decoded,
    parse_request,
)

UNREADABLE = "not a request that can be read"
_MOST_LEADING_LINES = 10_000  # a file with no request among these is not a log
_MOST_STORED_RESPONSES = 100_000
_SGLANG_CUT_CHARS = 2048
_SGLANG_ADVICE = "start SGLang with --log-requests-format json --log-requests-level 3"
_SGLANG_TEXT_LINE = re.compile(r"\] (Receive|Finish)( OpenAI)?: obj=")
_OTHER_ROUTE = re.compile("embed|rerank|moderation|audio|speech|transcription|image|count_tokens|tokenize")


def is_request(record: JsonObject) -> bool:
    """Whether a record looks like a line of a request log."""
    return _is_sglang_event(record) or any(key in record for key in (*PROMPT_KEYS, *WRAPPER_KEYS))


def refuse_text_log(name: object, line: BadLine) -> None:
    if _SGLANG_TEXT_LINE.search(line.start):
        raise TraceError(f"{name} is SGLang's request log as text, which cannot be read; {_SGLANG_ADVICE}")


class LogReader:
    """`prefer_text` takes a prompt's text where the log has both that and its token ids."""

    def __init__(self, name: object, *, prefer_text: bool = False) -> None:
        self.skipped = Skipped()
        self._name, self._prefer_text = name, prefer_text
        self._received: dict[str, tuple[int, JsonObject]] = {}  # SGLang's, until they finish
        self._stored: OrderedDict[str, list[object]] = OrderedDict()  # a conversation's items, by response id
        self._requests = 0

    def requests(self, lines: Lines) -> Iterator[tuple[int, LoggedRequest]]:
        """Each request, with the number of its line."""
        for number, record in lines:
            if isinstance(record, BadLine):
                refuse_text_log(self._name, record)
                reason, detail = ("cut short", "") if record.is_cut else ("no JSON object", record.cause)
                self.skipped.add(number, reason, detail)
            elif _is_sglang_event(record):
                yield from self._sglang_event(number, record)
            else:
                yield from self._read(number, record)
            if not (self._requests or self._received) and self.skipped.lines >= _MOST_LEADING_LINES:
                return
        for number, record in self._received.values():
            yield from self._read(number, record)

    def _read(self, number: int, record: JsonObject) -> Iterator[tuple[int, LoggedRequest]]:
        try:
            body = body_of(record)
            if reason := _why_not_generated(record, body):
                self.skipped.add(number, reason)
                return
            earlier = str(body.get("previous_response_id") or "") if "input" in body else ""
            if earlier and earlier not in self._stored:
                self.skipped.add(number, "continues a response that the log does not hold")
                return
            if earlier:
                items = [*self._stored[earlier], *_items(body["input"])]
                body = body | {"input": items, "previous_response_id": None}
            outside = {
                key: value for key, value in record.items() if key not in (*PROMPT_KEYS, *WRAPPER_KEYS)
            }
            requests = [parse_request(outside | {"body": single}) for single in _unbatched(body)]
        except ValueError as error:
            self.skipped.add(number, UNREADABLE, error)
            return
        if "input" in body and requests[0].reply:
            self._store(body, decoded(record.get("response")))
        self._requests += len(requests)
        yield from ((number, request) for request in requests)

    def _store(self, body: JsonObject, response: object) -> None:
        """Keeps a Responses conversation for the request that continues it. Instructions are not kept."""
        if isinstance(response, dict):
            self._stored[str(response.get("id"))] = _items(body["input"]) + _items(response.get("output"))
            if len(self._stored) > _MOST_STORED_RESPONSES:
                self._stored.popitem(last=False)

    def _sglang_event(self, number: int, event: JsonObject) -> Iterator[tuple[int, LoggedRequest]]:
        """Joins the two lines that SGLang writes for a request: on receiving it, and on finishing it."""
        rid, obj = str(event.get("rid")), event["obj"]
        if event["event"] not in ("request.received", "request.finished") or rid.startswith("HEALTH_CHECK"):
            return  # a request to an OpenAI route is logged once more, before its template is applied
        text, ids = obj.get("text"), obj.get("input_ids")
        if not obj.keys() & {"text", "input_ids"} or _is_abridged(text) or _is_abridged(ids):
            raise TraceError(f"{self._name}, line {number}: the prompt is not logged whole; {_SGLANG_ADVICE}")
        body = obj | {"input_ids": None} if self._prefer_text and text else obj
        record = {"timestamp": event.get("timestamp") or event.get("logged_at"), "body": body}
        if event["event"] == "request.received":
            if rid in self._received:
                yield from self._read(*self._received[rid])
            self._received[rid] = number, record
            return
        number, received = self._received.pop(rid, (number, record))
        ended = {"end_time": record["timestamp"], "response": event.get("out")}
        yield from self._read(number, received | {"body": body} | ended)


def _items(given: object) -> list[object]:
    return given if isinstance(given, list) else [{"role": "user", "content": given}] if given else []


def _is_sglang_event(record: JsonObject) -> bool:
    return str(record.get("event")).startswith("request.") and isinstance(record.get("obj"), dict)


def _is_abridged(prompt: object) -> bool:
    """Below level 3, SGLang replaces the middle of a long prompt with three dots."""
    half = _SGLANG_CUT_CHARS // 2
    if isinstance(prompt, str):
        return len(prompt) == _SGLANG_CUT_CHARS + 3 and prompt[half:-half] == "..."
    if isinstance(prompt, list) and prompt:
        return prompt[half : half + 1] == ["..."] or (
            not isinstance(prompt[0], int) and any(map(_is_abridged, prompt))
        )
    return False


def _why_not_generated(record: JsonObject, body: JsonObject) -> str | None:
    """The reason to leave out a record, if it is not a prompt that a model generated from."""
    route = " ".join(str(record.get(key) or "") for key in ROUTE_KEYS).lower()
    if _OTHER_ROUTE.search(route) or _is_embedding(record, body) or not any(map(body.get, PROMPT_KEYS)):
        return "not a request to generate text"
    if record.get("cache_hit") in (True, "True") or record.get("status") == "failure":
        return "failed, or was answered from the gateway's own cache"
    messages = body.get("messages")
    if isinstance(messages, list) and len(messages) == 1 and "redacted-by-litellm" in str(messages)[:100]:
        return "the gateway redacted the prompt"
    return None


def _is_embedding(record: JsonObject, body: JsonObject) -> bool:
    """An embedding request has an `input`, as a Responses request does."""
    given, response = body.get("input"), record.get("response")
    return given is not None and (
        bool(body.keys() & {"encoding_format", "dimensions"})
        or "embed" in str(body.get("model")).lower()
        or (isinstance(given, list) and not any(isinstance(item, dict) for item in given))
        or (isinstance(response, dict) and "data" in response)
    )


def _unbatched(body: JsonObject) -> list[JsonObject]:
    """One body for each prompt of a batch."""
    for key in ("input_ids", "prompt", "text"):
        prompts = body.get(key)
        if isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list):
            return [body | {key: prompt} for prompt in prompts]
        if prompts:
            break
    return [body]
