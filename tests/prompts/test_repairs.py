"""When a client only appends, so does the prompt. These run SGLang's handlers without a server."""

import itertools
import json
from functools import cache

import pytest

from radixkv.core import repairs
from radixkv.core.chat_apis import CHAT, MESSAGES, RESPONSES, ROUTES, route_of
from tests.prompts.chat_model import tokenizer
from tests.prompts.conversations import TEMPLATES, Said, body, conversation

NONE = frozenset()
PLAIN = [Said("system", ["Be brief."]), Said("user", ["Hello."])]


@pytest.fixture(scope="module")
def renderers(tmp_path_factory):
    from radixkv.render import offline

    @cache
    def renderer(template, parser=None):
        folder = tmp_path_factory.mktemp("model")
        tokenizer(TEMPLATES[template]).save_pretrained(folder)
        return offline.load(str(folder), {"tool-call-parser": parser})

    return renderer


def text_of(renderer, route, request, made=repairs.ALL):
    return renderer.decode(renderer.render(route, request, made).tokens)


def assert_only_appends(renderer, route, made):
    choices = itertools.cycle((None, "none", "move", "none", "look"))
    for seed in range(8):
        kept = ""
        for said in conversation(seed):
            text = text_of(renderer, route, body(route, said, next(choices), nonce=len(said)), made)
            assert text.startswith(kept)
            kept = text.removesuffix("<|start|>assistant\n")
            texts = [one for turn in said for one in turn.texts]
            assert [text.count(one) for one in texts] == [1] * len(texts)
            assert sorted(texts, key=text.index) == texts


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("template", TEMPLATES)
def test_the_prompt_only_appends_and_has_every_text_once_and_in_order(renderers, template, route):
    assert_only_appends(renderers(template), route, repairs.ALL)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("left_out", sorted(repairs.ALL))
def test_each_repair_is_needed(renderers, route, left_out):
    with pytest.raises(AssertionError):
        assert_only_appends(renderers("gathers"), route, repairs.ALL - {left_out})


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_request_that_needs_no_repair_gets_the_tokens_that_sglang_gives(renderers, template, route):
    heads = [[], [Said("system", ["Be brief.", "Be kind."])]]
    heads += [[PLAIN[0], Said("developer", ["Be right.", "Be quick."])]] * (route == RESPONSES)
    for head in heads:
        request = body(route, [*head, PLAIN[1]])
        repaired, plain = (renderers(template).render(route, request, made) for made in (repairs.ALL, NONE))
        assert repaired == plain


def test_a_late_message_is_tagged_only_where_the_template_cannot_print_it(renderers):
    request = body(CHAT, [*PLAIN, Said("developer", ["Stop soon."])])
    assert "Hello.\n\n<system>Stop soon.</system><|end|>" in text_of(renderers("refuses"), CHAT, request)
    assert "system\nStop soon.<|end|>" in text_of(renderers("takes parts, and no developer"), CHAT, request)
    assert renderers("refuses").render(CHAT, request, repairs.ALL).repairs == {"late_system"}
    assert renderers("prints every role").render(CHAT, request, repairs.ALL).repairs == NONE


@pytest.mark.parametrize("route", ROUTES)
def test_the_quick_test_misses_no_repair_and_a_body_shows_its_api(renderers, route):
    for seed, choice in itertools.product(range(8), (None, "none", "move")):
        request = body(route, next(conversation(seed)), choice)
        made = renderers("refuses").render(route, request, repairs.ALL).repairs
        assert repairs.may_change_template_input(request) or not made
        assert route_of(request) == route


def allows(renderer, choice, answer, **fields):
    """Whether the grammar that the server would decode with lets the model give this answer."""
    import copy

    import xgrammar
    from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest

    chat = copy.copy(renderer._chat)
    renderer.repairer.attach(chat, repairs.ALL, lambda name: None)
    with renderer._context():
        internal, _ = chat._convert_to_internal_request(
            ChatCompletionRequest(**body(CHAT, PLAIN, choice) | fields)
        )
    if not (tag := internal.sampling_params.get("structural_tag")):
        return True
    if "structures" in (legacy := json.loads(tag)):
        items = [xgrammar.StructuralTagItem(**structure) for structure in legacy["structures"]]
        tag = xgrammar.StructuralTag.from_legacy_structural_tag(items, legacy["triggers"])
        tag.format.at_least_one = legacy["at_least_one"]
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), max_threads=1)
    return xgrammar.GrammarMatcher(compiler.compile_structural_tag(tag)).accept_string(answer)


@pytest.mark.parametrize(
    ("parser", "call"),
    [
        ("hermes", '<tool_call>{"name":"NAME", "arguments":{}}</tool_call>'),
        ("qwen", '<tool_call>\n{"name":"NAME", "arguments":{}}\n</tool_call>'),
    ],
)
def test_the_answer_is_held_to_the_choice(renderers, parser, call):
    renderer, look, move = renderers("refuses", parser), *(call.replace("NAME", n) for n in ("look", "move"))
    assert allows(renderer, "none", "I would <rather> not call a tool.")
    assert not allows(renderer, "none", f"Well. {look}")
    assert allows(renderer, "move", move)
    assert not allows(renderer, "move", look)
    assert allows(renderer, None, look)


@pytest.mark.parametrize("parser", ["llama3", "pythonic"])
def test_tools_stay_hidden_where_a_call_cannot_be_forbidden(renderers, parser):
    assert "finish" not in text_of(renderers("refuses", parser), CHAT, body(CHAT, PLAIN, "none"))
    assert "finish" in text_of(renderers("refuses", parser), CHAT, body(CHAT, PLAIN, "move"))


def test_different_media_give_different_tokens_from_where_they_stand(renderers):
    def rendered(data):
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
        request = {"messages": [{"role": "user", "content": [{"type": "text", "text": "See."}, image]}]}
        return renderers("refuses").render(MESSAGES, request, repairs.ALL)

    assert rendered("AAAA").has_media
    assert rendered("AAAA") == rendered("AAAA") != rendered("BBBB")


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"messages": [{"role": "narrator", "content": "a secret"}]}, "messages.0"),
        (
            body(CHAT, PLAIN) | {"chat_template_kwargs": {"chat_template": "a secret"}},
            "its own chat_template",
        ),
        ({"input_ids": [[1], [2]]}, "one prompt"),
    ],
)
def test_what_cannot_be_rendered_is_refused_without_its_text(renderers, request_, cause):
    with pytest.raises(ValueError, match=cause) as error:
        renderers("refuses").render(CHAT, request_, repairs.ALL)
    assert "secret" not in str(error.value)
