"""Refuses near misses: questions that an embedding places side by side, but that need different answers.

A guard that fires wrongly costs one generation, and one that stays silent serves a wrong answer. So they lean
towards refusing.
"""

import re
import unicodedata
from collections.abc import Callable, Mapping
from difflib import SequenceMatcher
from itertools import combinations

import snowballstemmer

from radixkv.semantic import english
from radixkv.semantic.embedder import Embedder

_MOST_SHARED_WORDS = 5
_SYNONYM_COSINE = 0.8
_LONGEST_SYMBOL = 3
_MOST_FOREIGN_SHARE = 1 / 3

_CONTRACTIONS = [
    (re.compile(pattern, re.IGNORECASE), full)
    for pattern, full in (
        (r"\b(?:can'?t|cannot)\b", "can not"),
        (r"\bwon'?t\b", "will not"),
        (r"\b(do|does|did|is|are|was|were|has|have|had|[cw]ould|should|must|need|ai)n'?t\b", r"\1 not"),
        (r"\b(what|who|where|when|how|that|it)'?s\b", r"\1 is"),
        (r"(?<=\w)'(?:s|m|re|ve|d|ll)\b", ""),
    )
]
_TOKEN = re.compile(
    r"""
      (?P<quoted>  "[^"]*" | `+[^`]+`+ | (?<!\w)'[^']+'(?!\w) )
    | (?P<number>  (?:(?<![\w)])[-.])? \d+ (?:[.,:/-]\d+)* (?:\ ?[ap]m\b)? )
    | (?P<code>    (?<!\S)(?:--?|\.)[^\W\d][\w-]* | \w+(?:[._@/\\]\w+)+ )
    | (?P<word>    [^\W\d_]+ )
    | (?P<stop>    (?!(?<=\d)!) [.?!:]+(?=\s|$) | \n )
    | (?P<symbol>  (?<![^\W\d])- | -(?![^\W\d]) | [^\s,;'"-] )
    """,
    re.VERBOSE | re.IGNORECASE,
)
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_stem: Callable[[str], str] = snowballstemmer.stemmer("english").stemWord
_OPPOSITES = [{_stem(word): side for word, side in pair.items()} for pair in english.OPPOSITES]


class _Wording:
    def __init__(self, question: str) -> None:
        text = unicodedata.normalize("NFC", question).translate(_QUOTES)
        for pattern, full in _CONTRACTIONS:
            text = pattern.sub(full, text)
        self.numbers: list[str] = []
        self.literals: list[str] = []
        self.words: list[str] = []
        self.names: set[str] = set()
        self.spellings: list[str] = []  # the words, with their capitals unless grammar explains them
        starts_sentence, follows_number = True, False
        for token in _TOKEN.finditer(text):
            kind, word = token.lastgroup, token[0].lower()
            if kind == "number" or word in english.NUMBERS:
                self.numbers.append(english.NUMBERS.get(word, word.replace(" ", "")))
            elif kind == "word":
                self.words.append(word)
                explained = question.isupper() or (starts_sentence and token[0].istitle())
                self.spellings.append(_spelling(token[0], explained and not follows_number))
                if word != "i" and not (token[0].islower() or (starts_sentence and token[0].istitle())):
                    self.names.add(_stem(word))
            elif kind != "stop":
                self.literals.append(token[0])
            starts_sentence, follows_number = kind == "stop", kind == "number" or word in english.NUMBERS
        self.stems = [_stem(word) for word in self.words]
        self.content = {_stem(word) for word in self.words if word not in english.FILLERS}

    def groups(self, classes: Mapping[str, int]) -> set[int]:
        return {classes[word] for word in self.words if word in classes}


def _is_english(word: str) -> bool:
    return word in english.DICTIONARY and word not in english.FALSE_FRIENDS


def _spelling(word: str, explained: bool) -> str:
    """The word in lower case, unless it may be a symbol or a unit, whose case is part of its meaning."""
    lower = word.lower()
    if len(word) > _LONGEST_SYMBOL:
        ordinary = _is_english(lower) and (word.istitle() or word.isupper())
    else:
        ordinary = word == "I" or (explained and (lower in english.FILLERS or len(word) == _LONGEST_SYMBOL))
    return lower if ordinary else word


def _negation(a: _Wording, b: _Wording) -> bool:
    return sum(map(english.NEGATIONS.__contains__, a.words)) > sum(
        map(english.NEGATIONS.__contains__, b.words)
    )


def _opposite(a: _Wording, b: _Wording) -> bool:
    only_a, only_b = set(a.stems) - set(b.stems), set(b.stems) - set(a.stems)
    for sides in _OPPOSITES:
        if any(sides[x] != sides[y] for x in only_a & sides.keys() for y in only_b & sides.keys()):
            return True
    roots = {root for word in b.words if _stem(word) in only_b for root in (_stem(word), *_roots(word))}
    return any(roots & _roots(word) for word in a.words if _stem(word) in only_a)


def _roots(word: str) -> set[str]:
    return {_stem(word[len(p) :]) for p in english.PREFIXES if word.startswith(p) and len(word) > len(p) + 2}


def _order(a: _Wording, b: _Wording) -> bool:
    """Whether two words have traded places between the questions."""
    first, second = _places(a), _places(b)
    moved = [stem for stem in first.keys() & second.keys() if first[stem] != second[stem]]
    return any(first[x] == second[y] and first[y] == second[x] for x, y in combinations(moved, 2))


def _places(wording: _Wording) -> dict[str, list[object]]:
    """Finds each word's place: the role word before it, or else how many words came first."""
    places: dict[str, list[object]] = {}
    role, count = None, 0
    for word, stem in zip(wording.words, wording.stems, strict=True):
        if word in english.ROLES:
            role = english.ROLES[word]
        elif word not in english.FILLERS:
            places.setdefault(stem, []).append(("after", role) if role is not None else count)
            role, count = None, count + 1
    return places


def _grammar(a: _Wording, b: _Wording) -> bool:
    """Whether the questions differ in kind: why or how, was or is, my or your, open or closed."""
    for classes in (english.QUESTION_WORDS, english.TENSES, english.PERSONS):
        ours, theirs = a.groups(classes), b.groups(classes)
        if ours and theirs and not ours & theirs:
            return True
    closed = bool(a.words) and a.words[0] in english.YES_OR_NO and not a.groups(english.QUESTION_WORDS)
    return closed and bool(b.groups(english.QUESTION_WORDS))


def _detail(a: _Wording, b: _Wording) -> bool:
    """Whether a word was changed. The more two questions share, the less the cosine shows that."""
    return len(a.content & b.content) > _MOST_SHARED_WORDS and not a.content <= set(b.stems)


def _case(a: _Wording, b: _Wording) -> bool:
    """Whether a word that both have is written in another case, as in mW and MW."""
    cased = {word.lower() for word in a.spellings if word != word.lower()} & set(b.words)
    ours, theirs = ([word for word in side.spellings if word.lower() in cased] for side in (a, b))
    return ours != theirs


def _language(a: _Wording, b: _Wording) -> bool:
    """Whether a question is not English, or differs in a word that is not. Any such word may negate it."""
    foreign = [word for word in a.words if not _is_english(word)]
    return len(foreign) > _MOST_FOREIGN_SHARE * len(a.words) or any(
        a.words.count(word) != b.words.count(word) for word in foreign
    )


_GUARDS: dict[str, Callable[[_Wording, _Wording], bool]] = {
    "number": lambda a, b: a.numbers != b.numbers,
    "literal": lambda a, b: a.literals != b.literals,
    "negation": _negation,
    "name": lambda a, b: not a.names <= set(b.stems),
    "opposite": _opposite,
    "order": _order,
    "grammar": _grammar,
    "detail": _detail,
    "case": _case,
    "language": _language,
}
NAMES = (*_GUARDS, "substitution")


def _replaced(a: _Wording, b: _Wording) -> list[str] | None:
    """If the questions are one wording with a word or two replaced: what stands there in each."""
    changes = [span for tag, *span in SequenceMatcher(None, a.stems, b.stems).get_opcodes() if tag != "equal"]
    if len(changes) != 1:
        return None
    a_start, a_end, b_start, b_end = changes[0]
    spans = a.words[a_start:a_end], b.words[b_start:b_end]
    sides = [[word for word in span if word not in english.FILLERS] for span in spans]
    return [" ".join(side) for side in sides] if all(0 < len(side) <= 2 for side in sides) else None


def objection(stored: str, asked: str, embedder: Embedder) -> str | None:
    """The first guard that tells the two questions apart."""
    if unicodedata.normalize("NFC", stored.strip()) == unicodedata.normalize("NFC", asked.strip()):
        return None
    a, b = _Wording(stored), _Wording(asked)
    for name, differ in _GUARDS.items():
        if differ(a, b) or differ(b, a):
            return name
    if sides := _replaced(a, b):
        was, now = map(embedder.embed, sides)
        if was is None or now is None or was @ now < _SYNONYM_COSINE:
            return "substitution"
    return None
