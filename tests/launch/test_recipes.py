"""The flags with which twenty popular models are served pass the launcher's checks, as they are typed."""

import json
from importlib.metadata import version

import pytest

from radixkv.engine import cuda
from radixkv.engine.arguments import command_line
from radixkv.launch import memory
from tests.launch.conftest import refusal

pytestmark = pytest.mark.smoke

RECIPES = {
    "deepseek-ai/DeepSeek-V4.1-Flash": (
        "--trust-remote-code --tp 4 --ep-size 4 --mem-fraction-static 0.8 --speculative-algorithm DSPARK"
        " --speculative-dspark-block-size 5 --cuda-graph-max-bs-decode 64 --reasoning-parser auto"
        " --tool-call-parser auto"
    ),
    "deepseek-ai/DeepSeek-V4-Flash-0731": (
        "--trust-remote-code --tp 8 --moe-runner-backend flashinfer_mxfp4 --speculative-algorithm DSPARK"
        " --disable-flashinfer-autotune --swa-full-tokens-ratio 0.1 --mem-fraction-static 0.90"
    ),
    "zai-org/GLM-5.3": (
        "--tp 8 --speculative-algorithm EAGLE --speculative-num-steps 5 --speculative-eagle-topk 1"
        " --speculative-num-draft-tokens 6 --mem-fraction-static 0.8"
    ),
    "zai-org/GLM-5.3-Flash": (
        "--tp-size 4 --dsa-prefill-backend trtllm --dsa-decode-backend trtllm --kv-cache-dtype fp8_e4m3"
        " --moe-runner-backend flashinfer_trtllm --speculative-algorithm EAGLE --speculative-num-steps 5"
        " --speculative-eagle-topk 1 --speculative-num-draft-tokens 6 --reasoning-parser glm45"
        " --tool-call-parser glm47"
    ),
    "moonshotai/Kimi-K3": (
        "--trust-remote-code --tp-size 8 --mem-fraction-static 0.85 --reasoning-parser kimi_k3"
        " --tool-call-parser kimi_k3"
    ),
    "MiniMaxAI/MiniMax-M3": (
        "--trust-remote-code --tp 8 --attention-backend fa4 --moe-runner-backend deep_gemm"
        " --chunked-prefill-size 8192 --mem-fraction-static 0.65"
    ),
    "Qwen/Qwen3.8-Flash-Next": (
        "--tp 4 --mem-fraction-static 0.85 --chunked-prefill-size 8192"
        " --linear-attn-prefill-backend flashinfer --linear-attn-decode-backend flashinfer"
        " --linear-attn-verify-backend triton --mamba-ssm-dtype bfloat16 --speculative-algorithm NEXTN"
        " --speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
        " --max-running-requests 96 --reasoning-parser auto"
    ),
    "Qwen/Qwen3.6-35B-A3B-FP8": (
        "--reasoning-parser qwen3 --tool-call-parser qwen3_coder --speculative-algorithm EAGLE"
        " --speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
        " --mem-fraction-static 0.8"
    ),
    "Qwen/Qwen3.5-397B-A17B": (
        "--tp 8 --reasoning-parser qwen3 --tool-call-parser qwen3_coder --speculative-algo NEXTN"
        " --speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
        " --mem-fraction-static 0.8"
    ),
    "moonshotai/Kimi-K2.6": "--tp 8 --trust-remote-code",
    "google/gemma-4-26B-A4B-it": "--reasoning-parser gemma4 --tool-call-parser gemma4",
    "MiniMaxAI/MiniMax-M2.7": (
        "--tp 4 --tool-call-parser minimax-m2 --reasoning-parser minimax-append-think --trust-remote-code"
        " --mem-fraction-static 0.85"
    ),
    "openai/gpt-oss-120b": "--reasoning-parser gpt-oss --tp 8",
    "deepseek-ai/DeepSeek-V3.2-Exp": "--tp 8 --dp 8 --enable-dp-attention",
    # Its recipe names the parser glm47, which SGLang has only for tool calls.
    "zai-org/GLM-4.7": "--reasoning-parser glm45 --tp 8",
    "deepseek-ai/DeepSeek-R1-0528": "--reasoning-parser deepseek-r1 --tp 8",
    "Qwen/Qwen3-VL-235B-A22B-Thinking": "--reasoning-parser qwen3 --tp 8",
    "Qwen/Qwen3-Coder-30B-A3B-Instruct": (
        "--tp 1 --context-length 8192 --page-size 32 --tool-call-parser qwen3_coder"
    ),
    "Qwen/Qwen3-235B-A22B-Thinking-2507": "--reasoning-parser qwen3 --tp 8",
    "meta-llama/Llama-3.3-70B-Instruct": "--tool-call-parser llama3 --tp 1",
}
# What a recipe adds for throughput. DeepSeek V3.2's first command has it already.
FOR_THROUGHPUT = [
    ("deepseek-ai/DeepSeek-V4-Flash-0731", "--attn-dp-size 8"),
    ("zai-org/GLM-5.3", "--dp 8 --enable-dp-attention"),
    ("moonshotai/Kimi-K3", "--dcp-size 8"),
    ("moonshotai/Kimi-K3", "--dcp-size 8 --pp-size 2 --nnodes 2"),
    ("deepseek-ai/DeepSeek-R1-0528", "--dp 8 --enable-dp-attention"),
]


@pytest.mark.parametrize("mode", ["prod", "shadow"])
@pytest.mark.parametrize(("model", "more"), [*((model, "") for model in RECIPES), *FOR_THROUGHPUT])
def test_a_recipe_passes_the_checks_with_every_flag_kept(launch, parser, monkeypatch, model, more, mode):
    monkeypatch.setattr(cuda, "has_gpu", lambda: True)
    monkeypatch.setattr(cuda, "numa_node", lambda gpu: None)
    monkeypatch.setattr(memory, "memory_limit", lambda: memory.Limit(2**40, "this machine"))
    words = ["--model-path", model, *f"{RECIPES[model]} {more}".split()]
    result = launch.typed("--check", "--mode", mode, *words)
    if "--enable-dp-attention" in words and not version("sglang").startswith("0."):
        assert "--enable-dp-attention was removed in SGLang 1.0; use --attn-dp-size" in refusal(result)
        words = " ".join(words).replace("--dp 8 --enable-dp-attention", "--attn-dp-size 8").split()
        result = launch.typed("--check", "--mode", mode, *words)
    assert (result.exit_code, result.stderr) == (0, "")
    resolved = json.loads(result.stdout)
    assert resolved["kv-cache"]["mode"] == mode
    kept = command_line(parser, {"model-path": resolved["model"]} | resolved["sglang"])
    assert parser.parse_args(kept) == parser.parse_args(words)
