"""A seeded Qwen2.5-VL, and pictures to show it. Its tokenizer has one token for each byte."""

import base64
import io
from pathlib import Path

import numpy as np
from PIL import Image

from radixkv.config.json_types import JsonObject
from radixkv.harness import seeded

_BYTES = 256
_PRINTABLE = 94  # the first ids are those of ASCII's visible characters
_SPECIAL = ("endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
_IDS = {name: _BYTES + index for index, name in enumerate(_SPECIAL)}
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CONFIG: JsonObject = {
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "text_config": {
        "vocab_size": seeded.VOCABULARY,
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "bos_token_id": _IDS["endoftext"],
        "eos_token_id": _IDS["im_end"],
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [16, 24, 24]},
    },
    "vision_config": {
        "depth": 2,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_heads": 2,
        "out_hidden_size": 256,
        "fullatt_block_indexes": [1],
    },
    "image_token_id": _IDS["image_pad"],
    "video_token_id": _IDS["video_pad"],
    "vision_start_token_id": _IDS["vision_start"],
    "vision_end_token_id": _IDS["vision_end"],
}


def _write_processor(folder: Path) -> None:
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    marks = [f"<|{name}|>" for name in _SPECIAL]
    vocabulary = {token: index for index, token in enumerate(sorted(ByteLevel.alphabet()) + marks)}
    processor = transformers.Qwen2_5_VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(),
        tokenizer=transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], extra_special_tokens=marks[1:]),
        video_processor=transformers.Qwen2VLVideoProcessor(),
        chat_template=_CHAT_TEMPLATE,
    )
    processor.save_pretrained(folder)


def model(seed: int = 0) -> Path:
    """The model's folder, written to the user's cache on first use."""

    def write(folder: Path) -> None:
        from radixkv.harness import seeded_transformers

        seeded_transformers.write(_CONFIG, seed, folder)
        _write_processor(folder)

    return seeded.write_once("images", seed, _CONFIG, write)


def prompt(seed: int, before: int, after: int) -> list[int]:
    """Token ids of random text, with one image between. Send the image itself as `image_data`."""
    text = np.random.default_rng(seed).integers(0, _PRINTABLE, before + after).tolist()
    return [*text[:before], _IDS["vision_start"], _IDS["image_pad"], _IDS["vision_end"], *text[before:]]


def noise(seed: int, width: int = 280, height: int = 280) -> str:
    """A picture of random pixels, as a data URL. It becomes one token for each 28x28 pixels."""
    return _data_url(
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))
    )


def grey(width: int, height: int) -> str:
    """A plain picture, as a data URL. All with one area give the model the same patches, on another grid."""
    return _data_url(Image.new("RGB", (width, height), "silver"))


def _data_url(picture: Image.Image) -> str:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
