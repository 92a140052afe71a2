"""The class of every field that SGLang declares for a request that takes a prompt.

SGLang's own types say what a field holds, and a rule here says how much. A name has one rule on all routes,
and among the sampling parameters too. `tests/server/test_odd_requests.py` fails for a field that has none.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from radixkv.server import patterns

MOST_SAMPLES = 1_024
MOST_SEQUENCES = 16_384  # prompts times samples


@dataclass(frozen=True)
class Rule:
    """Bounds on the numbers and strings anywhere in a field's value.

    `limits.py` measures the fields of a prompt: one `text`, or `prompts` of which there may be many. `media`
    is bounded only by the body's size. A client's value for an `internal` field is dropped.
    """

    role: Literal["option", "text", "prompts", "media", "internal"] = "option"
    low: float = -math.inf
    high: float | None = math.inf  # None stands for the model's last token id
    most_values: int = 4 * MOST_SEQUENCES
    most_characters: int = 65_536
    check_string: Callable[[str], None] | None = None

    def check(self, value: object, vocabulary: int) -> None:
        """Raises ValueError. A value of the wrong type is left to SGLang's own types."""
        high = vocabulary - 1 if self.high is None else self.high
        waiting, count = [value], 0
        for item in waiting:
            if isinstance(item, list | set | dict):
                if (count := count + len(item)) > self.most_values:
                    raise ValueError(f"it has more than {self.most_values:,} values")
                waiting += _extremes(list(item.values() if isinstance(item, dict) else item))
            elif isinstance(item, str):
                if len(item) > self.most_characters:
                    raise ValueError(f"it has more than {self.most_characters:,} characters")
                if self.check_string is not None:
                    self.check_string(item)
            elif type(item) in (int, float) and not self.low <= item <= high:  # type: ignore[operator]
                raise ValueError(f"must be from {self.low} to {high}")


def _extremes(items: list[object]) -> list[object]:
    """The least and the greatest of a list of numbers, which may be long. Any other list comes back whole."""
    if not items or not set(map(type, items)) <= {int, float}:
        return items
    numbers = np.array(items, np.float64)
    return [items[numbers.argmin()], items[numbers.argmax()]]


def _check_request_id(rid: str) -> None:
    if rid.startswith("HEALTH_CHECK"):
        raise ValueError("SGLang keeps ids that start with HEALTH_CHECK for itself")


_MANY = 2**25
_INT32 = Rule(low=-(2**31), high=2**31 - 1)
_INT64 = Rule(low=-(2**63), high=2**63 - 1)
TOKEN_IDS = Rule(low=0, high=None, most_values=_MANY)

_CLASSES = {
    Rule("prompts"): "documents input_ids instances items prompt questions text tokens",
    Rule("text"): """chat_template_kwargs context input instruct instructions messages query state suffix
        system template tools""",
    Rule("media"): "audio_data image_data images video_data",
    Rule("internal"): """decision_layout encoder_handoff encoder_urls http_worker_ipc lora_id
        multi_item_delimiter_indices need_wait_for_mm_inputs num_items_assigned received_time
        token_indices_to_pool""",
    TOKEN_IDS: "label_token_ids token_ids_logprob token_ids_logprob_rows",
    # Sampling divides the logits by these, or adds to them, in 32-bit floats.
    Rule(low=0, high=1e6): "temperature",
    Rule(low=1e-6, high=2): "repetition_penalty",
    Rule(low=-1e30, high=1e30, most_values=2**19): "logit_bias",
    Rule(low=-2, high=2): "frequency_penalty presence_penalty",
    Rule(low=0, high=1): "min_p top_p",
    # The model may compute in 16-bit floats.
    Rule(low=-65_504, high=65_504, most_values=_MANY): """input_embeds item_embed_overrides
        query_embed_overrides""",
    Rule(low=1, high=MOST_SAMPLES): "beam_width n",
    Rule(low=0, high=2**31 - 1): "logprobs min_new_tokens min_tokens top_logprobs top_logprobs_num",
    Rule(low=-1, high=2**31 - 1): "bidir_prefix_len logprob_start_len",
    Rule(low=0, high=1_024): """image_max_dynamic_patch max_dynamic_patch min_dynamic_patch
        video_max_dynamic_patch""",
    Rule(low=0, high=65_535): """bootstrap_port data_parallel_rank decode_tp_size disagg_prefill_dp_rank
        routed_dp_rank""",
    Rule(low=0, high=2**64 - 1): "bootstrap_room",
    _INT32: """best_of doc_split_options embed_override_token_id max_thinking_tokens max_tool_calls
        prompt_format_version routed_experts_start_len session_params stop_token_ids stream_interval top_k
        top_n""",
    _INT64: "max_completion_tokens max_new_tokens max_output_tokens max_tokens priority sampling_seed seed",
    Rule(most_characters=1_024, check_string=_check_request_id): "request_id rid",
    Rule(most_values=32, most_characters=4_096): "stop stop_sequences",
    Rule(most_values=32, most_characters=256, check_string=patterns.check_stop_pattern): "stop_regex",
    Rule(most_characters=2**20, check_string=patterns.check_schema): "json_schema structural_tag",
    Rule(most_characters=2**20, check_string=patterns.check_grammar): "ebnf",
    Rule(): "regex",
    # These hold other fields, or become them, and are checked again as such.
    Rule(most_values=2**20, most_characters=2**20): """format options output_config parameters
        response_format sampling_params""",
    # Switches, names and settings, whose type says the rest.
    Rule(most_characters=2**18): """add_generation_prompt add_special_tokens apply_softmax background betas
        bootstrap_host bootstrap_pair_key cache_salt continue_final_message conversation_id custom_labels
        custom_logit_processor custom_params ebnf_full_assistant echo external_trace_header extra_key
        ignore_eos images_config include item_first keep_alive kv_hints log_metrics lora_path metadata
        mm_content_hashes mm_hashes mm_processor_kwargs mm_routing_labels modalities model no_logs
        no_stop_trim parallel_tool_calls positional_embed_overrides previous_response_id raw read_kwargs
        reasoning reasoning_effort require_reasoning return_bytes return_cached_tokens_details
        return_documents return_entropy return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask
        return_flat_raw_sampling_mask_b64 return_flat_raw_top_logprobs return_flat_raw_top_logprobs_b64
        return_hidden_states return_indexer_topk return_input_ids_in_sglext return_logprob return_meta_info
        return_output_ids_in_sglext return_pooled_hidden_states return_prompt_token_ids return_routed_experts
        return_sampling_mask return_spec_tokens_details return_text_in_logprobs return_token_ids
        return_token_logprobs routing_key sampling_logprobs_mode score_extraction_token separate_reasoning
        service_tier session_id skip_special_tokens spaces_between_special_tokens store stream stream_options
        stream_reasoning task think thinking tool_choice truncation use_audio_in_video use_remaining_context
        user video_config watermark""",
}
RULES = {name: rule for rule, names in _CLASSES.items() for name in names.split()}
# SGLang works these sampling parameters out from the others, and trusts what it finds in them.
DERIVED = ("is_normalized", "stop_regex_max_len", "stop_regex_strs", "stop_str_max_len", "stop_strs")


def check_field(name: str, value: object, vocabulary: int, rule: Rule | None = None) -> None:
    """Raises ValueError, which names the field, if an option's value breaks its rule."""
    rule = rule or RULES.get(name)
    if rule is not None and rule.role == "option":
        try:
            rule.check(value, vocabulary)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
