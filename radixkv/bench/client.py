"""`radixkv bench client`: how much of a real client's prompts a second conversation finds cached."""

import json
import os
import subprocess
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click

from radixkv.config.json_types import JsonObject
from radixkv.harness import options, seeded
from radixkv.harness.server import Server

_TASKS = ("Say which files are here.", "Is there anything to commit?")
_CONTEXT_TOKENS = 131_072
_POOL_TOKENS = 65_536
_CLIENT_TIMEOUT_S = 600
# The parts of a chat template. Models differ in which of the first two comes first.
_SYSTEM = "{{ messages[0].content if messages[0].role == 'system' }}\n"
_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
_TURNS = """{% for message in messages[1 if messages[0].role == 'system' else 0:] %}<|im_end|>
<|im_start|>{{ message.role }}
{{ message.content or '' }}{{ message.tool_calls | tojson if message.tool_calls }}
{%- endfor %}<|im_end|>
<|im_start|>assistant
"""


def _write_model(template: str, folder: Path) -> None:
    """A tiny Llama with SmolLM2's tokenizer that answers "OK". What is cached does not depend on weights."""
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(options.SMOLLM2, model_max_length=_CONTEXT_TOKENS)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    (ok,), end = tokenizer.encode("OK"), tokenizer.eos_token_id
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=len(tokenizer), max_position_embeddings=_CONTEXT_TOKENS, eos_token_id=end, **shape
        )
    )
    # One dimension says that the last token was "OK", and another that it was not.
    embedding, head = model.model.embed_tokens.weight.data, model.lm_head.weight.data
    embedding[:, 0], embedding[ok, 0], embedding[ok, 1] = 1, 0, 1
    head[ok, 0] = head[end, 1] = 10
    model.to(torch.bfloat16).save_pretrained(folder)


def _converse(server: Server, client: Sequence[str], task: str) -> None:
    """Runs the client once, in folders of its own, and with none of the user's settings or keys."""
    home, project = server.folder / "home", server.folder / "home/project"
    project.mkdir(parents=True, exist_ok=True)
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_API_KEY": "none",
        "ANTHROPIC_MODEL": "default",
        "MAX_THINKING_TOKENS": "0",  # SGLang refuses thinking for a model without a reasoning parser
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": "none",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    words = [*(word.replace("{url}", server.url) for word in client), task]
    try:
        ended = subprocess.run(
            words,
            cwd=project,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_CLIENT_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise options.Refusal(f"cannot run the client: {error}") from None
    if ended.returncode:
        output = (ended.stdout + ended.stderr)[-2000:]
        raise options.Refusal(f"the client ended with status {ended.returncode}:\n{output}")


def _second_conversation(server: Server, client: Sequence[str]) -> dict[str, int]:
    totals = []
    for task in _TASKS:
        _converse(server, client, task)
        totals.append(server.stats())
    first, second = totals
    return {
        "prompt_tokens": second["prompt_tokens"] - first["prompt_tokens"],
        "cached_tokens": second["engine_cached_tokens"] - first["engine_cached_tokens"],
    }


@click.command("client")
@options.flags_option
@options.scratch_option
@click.option(
    "--tools-first", is_flag=True, help="Use a chat template with the tools before the system prompt."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.argument("client", nargs=-1, required=True)
def command(
    flags: JsonObject, scratch: Path | None, tools_first: bool, as_json: bool, client: tuple[str, ...]
) -> None:
    """Count what a real client's second conversation finds cached, in stock SGLang and in radixkv.

    CLIENT is a command that takes a task as its last argument, as in `radixkv bench client -- claude -p`. It
    finds the server in ANTHROPIC_BASE_URL or OPENAI_BASE_URL, or where an argument says {url}.
    """
    template = "<|im_start|>system\n" + (_TOOLS + _SYSTEM if tools_first else _SYSTEM + _TOOLS) + _TURNS
    model = seeded.write_once("answers-ok", 0, {"template": template}, partial(_write_model, template))
    flags = {"served-model-name": "default", "max-total-tokens": _POOL_TOKENS, **flags}
    results = {}
    with options.scratch_folder(scratch, "client") as folder:
        # Shadow mode changes no request and leaves SGLang its own cache, but counts its hits.
        for name, mode in (("sglang", "shadow"), ("radixkv", "prod")):
            settings = {"model": str(model), "sglang": flags, "kv-cache": {"mode": mode}}
            with Server(settings, folder / name) as server:
                results[name] = _second_conversation(server, client)
    if as_json:
        click.echo(json.dumps(results, indent=2))
        return
    for name, counts in results.items():
        click.echo(f"{name:<8} {counts['cached_tokens']:,} of {counts['prompt_tokens']:,} tokens were cached")
