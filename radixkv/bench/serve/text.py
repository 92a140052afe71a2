"""Prompts as text in which a word is a token, so that any server can take them."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from radixkv.harness import seeded

# Short and common, so that tokenizers keep each whole.
_WORDS = """
air arm art back bag ball bank bed bird blue boat body book box boy bread car case cat chair child city
class cloud cold corn cup dark day dog door dream earth east egg eye face farm field fire fish floor food
foot game garden girl glass gold grass green hair hand head heart hill home horse house ice iron island
king lake land leaf light line map market milk money moon morning music night north oil page paper park
plant rain red ring river road rock room salt sand school sea ship shop sky snow song south star stone
street summer sun table tea town train tree village voice wall water west wheel white wind window winter
wood world year
"""
WORDS = _WORDS.split()


class Piece(NamedTuple):
    """A stretch of a prompt. Equal labels give equal text."""

    label: int
    tokens: int


@lru_cache(maxsize=1 << 16)
def _words(piece: Piece, salt: int) -> str:
    picks = np.random.default_rng([salt, piece.label]).integers(len(WORDS), size=piece.tokens)
    return " ".join(WORDS[pick] for pick in picks.tolist())


def render(pieces: Sequence[Piece], salt: int) -> str:
    """Another salt gives the same pattern of sharing in text that no server has seen."""
    return " ".join(_words(piece, salt) for piece in pieces)


def write_seeded_tokenizer(folder: Path, vocabulary: int = seeded.VOCABULARY) -> Path:
    """Lets the seeded model take text, so that it is measured on the same routes as any other."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    names = ["<unk>", "<s>", "</s>", *WORDS]
    names += map(str, range(vocabulary - len(names)))
    words = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=words,
        unk_token="<unk>",
        eos_token="</s>",
        chat_template="{% for message in messages %}{{ message['content'] }} {% endfor %}",
    ).save_pretrained(folder)
    return folder
