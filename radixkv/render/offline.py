"""A renderer without a server, from a model's tokenizer and config. No code of the model's is run."""

import logging
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import orjson

with warnings.catch_warnings(action="ignore"):  # about GPU kernels, which rendering does not need
    from sglang.srt import runtime_context
    from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
    from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses
    from sglang.srt.parser.template_manager import TemplateManager
    from sglang.srt.server_args import ServerArgs
    from transformers import PretrainedConfig

    try:
        from sglang.srt.hf_transformers import get_config, get_tokenizer
    except ImportError:  # before 1.0
        from sglang.srt.utils.hf_transformers_utils import get_config, get_tokenizer

    from radixkv.render.renderer import Renderer

# SGLang keeps its settings in a global, which each renderer swaps for its own while it runs.
_SETTINGS_LOCK = threading.Lock()


def load(model: str, flags: Mapping[str, object]) -> Renderer:
    """Sets up SGLang's handlers as a server with these flags would. Raises whatever SGLang raises."""
    logging.getLogger("sglang").setLevel(logging.ERROR)  # it would remark on every request of a log
    options = flags.get("default-chat-template-kwargs")
    options = orjson.loads(options) if isinstance(options, str) else options
    arguments = ServerArgs(model_path="dummy", default_chat_template_kwargs=options)  # it loads no model
    settings = runtime_context.create_context(arguments, role="tokenizer")

    @contextmanager
    def context() -> Iterator[None]:
        with _SETTINGS_LOCK, runtime_context.use_context(settings):
            yield

    with context():
        chat, responses = _handlers(model, flags)
    return Renderer(chat, responses, context)


def _handlers(
    model: str, flags: Mapping[str, object]
) -> tuple[OpenAIServingChat, OpenAIServingResponses | None]:
    revision = flags.get("revision")
    tokenizer = get_tokenizer(flags.get("tokenizer-path") or model, revision=revision)
    config = PretrainedConfig()
    with suppress(Exception):  # a tokenizer alone serves every model that SGLang has no special case for
        config = get_config(model, trust_remote_code=False, revision=revision)
    config.architectures = config.architectures or []
    values = {name.replace("-", "_"): value for name, value in flags.items()}
    manager = SimpleNamespace(
        tokenizer=tokenizer,
        processor=None,
        server_args=None,
        model_path=model,
        served_model_name=model,
        model_config=SimpleNamespace(hf_config=config, is_multimodal=False, get_default_sampling_params=dict),
        config_value=values.get,
    )
    templates = TemplateManager()
    templates.initialize_templates(manager, model, flags.get("chat-template"))
    for parser in ("reasoning_parser", "tool_call_parser"):
        if values.get(parser) == "auto":
            values[parser] = getattr(templates, f"suggested_{parser}")
    responses = None
    with suppress(Exception):  # the server does without it too, as when gpt-oss's vocabulary is not at hand
        responses = OpenAIServingResponses(manager, templates)
    return OpenAIServingChat(manager, templates), responses
