"""The ids of sounds, videos and preprocessed input, which no seeded model takes."""

from array import array
from types import SimpleNamespace

import pytest
import torch
from radixkv_patches import media_identity as patch
from sglang.srt.multimodal.processors.base_processor import (
    Modality,
    MultimodalDataItem,
    MultimodalInputFormat,
)
from transformers import Qwen2VLImageProcessor


class Processor:
    def __init__(self, **settings):
        self.image_processor = Qwen2VLImageProcessor(**settings)


def intake(modality="VIDEO", start=2, frame_steps=1, settings=None, **fields):
    """The media of a prompt with one item of four tokens, after the patch has seen them."""
    fields = {"feature": torch.ones(4, 6), "offsets": [(start, start + 3)]} | fields
    item = MultimodalDataItem(modality=Modality[modality], **fields)
    item.set_pad_value()
    padded = [7] * start + item.padding_sequence(4) + [7]
    positions = torch.arange(len(padded)).repeat(3, 1) * torch.tensor([[frame_steps], [1], [1]])
    media = SimpleNamespace(mm_items=[item], padded_input_ids=padded, mrope_positions=positions)
    patch.rename_items(media, SimpleNamespace(processor=Processor(**settings or {})))
    return media


def ids(media):
    """The ids of the item, as they stand in the prompt."""
    [item] = media.mm_items
    [(first, last)] = item.offsets
    assert media.padded_input_ids[first : last + 1] == item.padding_sequence(4)
    return set(item.padding_sequence(4))


def test_the_same_item_has_the_same_ids_wherever_it_lies_and_however_often_it_is_seen():
    media = intake(start=9)
    patch.rename_items(media, SimpleNamespace(processor=None))
    assert ids(media) == ids(intake())


@pytest.mark.smoke
@pytest.mark.parametrize(
    "change",
    [
        {"feature": torch.zeros(4, 6)},
        {"feature": torch.ones(6, 4)},
        {"feature": [torch.ones(2, 6), torch.ones(2, 6)]},
        {"modality": "AUDIO"},
        {"model_specific_data": {"video_grid_thw": torch.tensor([[1, 2, 2]])}},
        {"model_specific_data": {"audio_feature_lens": [3]}},
        {"frame_steps": 2},
        {"settings": {"image_mean": [0.1, 0.2, 0.3]}},
    ],
    ids=["content", "shape", "pieces", "modality", "grid", "length", "frame rate", "processor"],
)
def test_items_that_differ_in_any_way_share_no_id(change):
    assert not ids(intake(**change)) & ids(intake())


def test_a_hash_that_comes_with_preprocessed_input_is_not_believed():
    claim = {"format": MultimodalInputFormat.PRECOMPUTED_EMBEDDING, "hash": 5}
    assert not ids(intake(feature=torch.zeros(4, 6), **claim)) & ids(intake(**claim))


def test_a_prompt_without_its_items_ids_is_salted_with_the_item():
    def salt(media, prompt):
        req = SimpleNamespace(origin_input_ids=array("q", prompt), multimodal_inputs=media, cache_salt="own")
        patch.salt_with_hidden_items(None, None, req)
        return req.cache_salt

    one, other = intake(), intake(feature=torch.zeros(4, 6))
    assert salt(one, one.padded_input_ids) == "own"
    assert len({"own", salt(one, [7] * 7), salt(other, [7] * 7)}) == 3
