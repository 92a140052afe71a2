"""Each kind of model on a real server with stock HiCache, against Transformers and its own cold answer."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from radixkv.harness import seeded, seeded_transformers
from radixkv.harness.seeded_shapes import SHAPES
from radixkv.harness.server import ServerError

pytestmark = pytest.mark.server

STOCK = {"mode": "stock", "tiers": ["gpu"]}
HICACHE = {
    "enable-hierarchical-cache": True,
    "hicache-ratio": 4,
    "hicache-write-policy": "write_through",
    "hicache-io-backend": "kernel",
    "hicache-mem-layout": "page_first",
    "page-size": 64,
}
TOLERANCE = 1e-4
PROMPT = seeded.prompt(1, 700)

# What tells a layer of the extra pool from one of the full KV.
SABOTAGE = {"window": "len(layer) < 2048", "state": "layer.dim() == 4", "sparse": "layer.itemsize == 1"}
LOSE_COPIES = """
from radixkv.engine.cpu import copies

def copy_rows(targets, *others, copy=copies.copy_rows):
    layer = targets[0]
    if not ({}):
        copy(targets, *others)

copies.copy_rows = copy_rows
"""


def assert_equals_transformers(folder, prompt, reply):
    expected = seeded.reference_logprobs(folder, prompt, reply.tokens)
    assert reply.logprobs == pytest.approx(expected, abs=TOLERANCE)


def ask_from_host(server, prompt):
    """Pushes all else out of the pool of 2,048 tokens first."""
    for seed in (2, 3):
        server.generate(seeded.prompt(seed, 1500), 1)
    reply = server.generate(prompt)
    assert reply.meta["cached_tokens_details"]["host"] == reply.cached_tokens >= 512
    return reply


@pytest.mark.parametrize("kind", [kind for kind in SHAPES if kind != "sparse-full-width"])
def test_cold_and_cached_answers_equal_transformers(serve, kind):
    server, folder = serve(STOCK, sglang=HICACHE, model=kind), seeded.model(kind)
    # The answer passes token 768, where the decode leaves a resume point.
    cold = server.generate(PROMPT, 80)
    assert cold.cached_tokens == 0
    assert_equals_transformers(folder, PROMPT, cold)

    next_turn = PROMPT + cold.tokens + seeded.prompt(4, 30)
    restored = ask_from_host(server, next_turn)
    assert restored.cached_tokens == 768
    assert_equals_transformers(folder, next_turn, restored)

    # Requests of one batch, each of which leaves a resume point inside its prefill.
    prompts = [seeded.prompt(seed, tokens) for seed, tokens in ((5, 300), (6, 150), (7, 270))]
    server.post("/generate", {"input_ids": prompts, "sampling_params": {"max_new_tokens": 2}})
    with ThreadPoolExecutor() as pool:
        for prompt, reply in zip(prompts, list(pool.map(server.generate, prompts)), strict=True):
            assert reply.cached_tokens >= 128
            assert_equals_transformers(folder, prompt, reply)


@pytest.mark.parametrize("kind", SABOTAGE)
def test_the_answer_depends_on_the_extra_pool(serve, tmp_path, monkeypatch, kind):
    (tmp_path / "sitecustomize.py").write_text(LOSE_COPIES.format(SABOTAGE[kind]))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    server = serve(
        STOCK, sglang=HICACHE | {"swa-full-tokens-ratio": 0.8, "chunked-prefill-size": 512}, model=kind
    )
    cold = server.generate(PROMPT)
    assert ask_from_host(server, PROMPT).logprobs != pytest.approx(cold.logprobs, abs=100 * TOLERANCE)


QWEN_TEXT = {name: value for name, value in SHAPES["qwen3.5-moe"].items() if name != "architectures"}
UNUSUAL = {
    "window": SHAPES["window"]
    | {"num_hidden_layers": 3, "sliding_window": 50, "tie_word_embeddings": True, "rope_parameters": None},
    "state": {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "text_config": QWEN_TEXT
        | {
            "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e7,
                "mrope_section": [4, 2, 2],
                "mrope_interleaved": True,
            },
        },
        "vision_config": {
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": 128,
        },
    },
    "sparse": {name: value for name, value in SHAPES["glm-5"].items() if name != "moe_layer_freq"}
    | {"architectures": ["DeepseekV32ForCausalLM"], "index_topk_pattern": None, "tie_word_embeddings": True},
}


@pytest.mark.parametrize("kind", UNUSUAL)
def test_a_checkpoint_as_transformers_saves_it_runs_on_two_ranks(serve, tmp_path, kind):
    """It has no tokenizer and no processor, and the settings say nothing of its architecture."""
    seeded_transformers.write(UNUSUAL[kind], 1, tmp_path)
    server = serve(STOCK, sglang=HICACHE | {"tp-size": 2}, model=tmp_path)
    assert_equals_transformers(tmp_path, PROMPT, server.generate(PROMPT))
    assert_equals_transformers(tmp_path, PROMPT, ask_from_host(server, PROMPT))


def test_an_indexer_of_another_width_is_refused_by_name(serve):
    with pytest.raises(ServerError, match="index_head_dim is 64, and SGLang's pool takes only 128"):
        serve(STOCK, sglang={"json-model-override-args": {"index_head_dim": 64}}, model="sparse")
