"""Questions with known answers that lie deep in the prompt, where only the cached KV can supply them."""

from typing import NamedTuple

import numpy as np

from radixkv.bench.serve.text import WORDS

ANSWER_TOKENS = 16
_LINE_TOKENS = 14


class QuizQuestion(NamedTuple):
    kind: str
    prompt: str
    answer: str


_FORMS = {
    "retrieval": (
        "The {0} {1} is kept in room {2} .",
        "In which room is the {0} {1} kept?",
    ),
    "code": (
        "def {0}_{1} ():  # the {0} of a {1}\n    return {2}",
        "Reply with the number only. What does {0}_{1}() return?",
    ),
}


def questions(count: int, prompt_tokens: int, salt: int) -> list[QuizQuestion]:
    """Retrieval and code questions in turn, each about a document of its own."""
    random = np.random.default_rng(salt)
    lines = min(max(2, prompt_tokens // _LINE_TOKENS), len(WORDS) ** 2)
    made = []
    for index in range(count):
        kind, (line, question) = list(_FORMS.items())[index % len(_FORMS)]
        facts = [
            (WORDS[pair // len(WORDS)], WORDS[pair % len(WORDS)], random.integers(100, 1000))
            for pair in random.choice(len(WORDS) ** 2, lines, replace=False)
        ]
        asked = facts[random.integers(lines)]
        document = "\n".join(line.format(*fact) for fact in facts)
        made.append(QuizQuestion(kind, f"{document}\n\n{question.format(*asked)}", str(asked[2])))
    return made
