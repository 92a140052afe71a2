"""A model that takes images, in prod: an image hits from every tier, and never gets another's KV."""

import pytest

from radixkv.harness import media
from radixkv.harness.walk import overwriting, served_by, walk
from tests.live import anthropic_client, assert_at_rest, openai_client, same_answer

pytestmark = pytest.mark.server

# With the image's opening mark, the text before it fills four blocks. The image takes 100 tokens.
BEFORE, AFTER, SHARED, WHOLE = 63, 200, 64, 352


@pytest.fixture(scope="module")
def shared(serve_module):
    return serve_module(model=media.model(), env={"OMP_NUM_THREADS": "1"})


@pytest.fixture
def server(shared):
    yield shared
    assert_at_rest(shared)


def test_an_image_hits_from_every_tier_and_after_a_restart(server):
    prompt = media.prompt(1, BEFORE, AFTER)
    steps = walk(server, prompt, restart=True, demote=overwriting(WHOLE), image_data=media.noise(1))
    cold = next(steps).reply
    for step in steps:
        assert served_by(server, step.reply) == {step.tier: WHOLE}
        assert same_answer(step.reply, cold)


@pytest.mark.smoke
@pytest.mark.parametrize("tier", ["gpu", "nvme"])
@pytest.mark.parametrize(
    ("first", "second", "fields"),
    [
        pytest.param(media.noise(2), media.noise(3), {}, id="other pixels"),
        pytest.param(media.grey(560, 140), media.grey(140, 560), {}, id="the same pixels on another grid"),
        pytest.param(
            media.noise(4), media.noise(5), {"mm_hashes": ["abcdef"]}, id="the same hash from a client"
        ),
    ],
)
def test_two_images_share_only_the_text_before_them(server, tier, first, second, fields):
    server.flush()
    prompt = media.prompt(2, BEFORE, AFTER)
    other = server.generate(prompt, image_data=first, **fields)
    overwriting(WHOLE)(server, tier)
    reply = server.generate(prompt, image_data=second, **fields)
    assert served_by(server, reply) == {tier: SHARED}
    assert same_answer(reply, server.generate(prompt, image_data=second, cache_salt="cold"))
    assert not same_answer(reply, other)
    assert server.generate(prompt, image_data=second).cached_tokens == WHOLE


def test_a_conversation_keeps_its_first_image_when_a_second_is_added(server):
    def turn(seed):
        picture = {"type": "image_url", "image_url": {"url": media.noise(seed)}}
        return {"role": "user", "content": [picture, {"type": "text", "text": "What is in this picture?"}]}

    def usage(*messages, **options):
        completions = openai_client(server).chat.completions
        return completions.create(model="default", messages=messages, max_tokens=1, **options).usage

    first = usage(turn(6), n=2)
    server.evict("host-memory")
    second = usage(turn(6), {"role": "assistant", "content": "Noise."}, turn(7))
    assert second.prompt_tokens_details.cached_tokens == first.prompt_tokens // 16 * 16 > 100


def test_a_breakpoint_after_an_image_is_read_only_up_to_the_image(server):
    def usage(seed):
        source = {"type": "base64", "media_type": "image/png", "data": media.noise(seed).partition(",")[2]}
        question = {"type": "text", "text": "What is this? " * 10, "cache_control": {"type": "ephemeral"}}
        turn = {"role": "user", "content": [{"type": "image", "source": source}, question]}
        messages = anthropic_client(server).messages
        return messages.create(model="default", system="s" * 128, messages=[turn], max_tokens=1).usage

    first, other = usage(8), usage(9)
    assert other.cache_read_input_tokens == first.cache_creation_input_tokens == 128 + 16
