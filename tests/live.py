"""What tests of a live server ask and check in the same way."""

import itertools

import pytest

from radixkv.harness import seeded

# What `Server.check` gives once no request runs and no block moves.
AT_REST = {"ok": True, "transfers": 0, "locked_tokens": 0, "leaked_tokens": 0}

_seeds = itertools.count(2_000_000)


def fresh_ids(count, vocabulary=seeded.VOCABULARY):
    """A prompt that no test of this run has sent before."""
    return seeded.prompt(next(_seeds), count, vocabulary)


def fresh_text(count):
    """The same as text, of about `count` tokens for a server with `chat_flags`."""
    from tests.prompts.chat_model import words

    return words(next(_seeds), count)


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def openai_client(server, key="none"):
    """OpenAI's own client for anything with a `url`. It does not retry, so that a failure shows."""
    import openai

    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def anthropic_client(server, key="none"):
    import anthropic

    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def same_answer(reply, reference):
    return reply.tokens == reference.tokens and reply.logprobs == pytest.approx(reference.logprobs, abs=1e-3)


def assert_at_rest(server):
    """Asserts that the tree is sound, that no page is locked or lost, and that no observer has failed."""
    state, errors = server.check(), server.stats()["engine"]["observer_errors"]
    assert state == AT_REST, state
    assert errors == 0, server.log()[-2000:]
