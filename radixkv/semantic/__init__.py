"""The semantic answer cache: an earlier answer, for a question that means the same. It is approximate."""

from importlib.util import find_spec

_LIBRARIES = ("faiss", "sentence_transformers", "snowballstemmer", "spellchecker")


class EmbedderError(Exception):
    """The embedding model could not be loaded."""


def missing_extra() -> str | None:
    """What to tell the user, if the optional libraries are not installed."""
    missing = [name for name in _LIBRARIES if find_spec(name) is None]
    if not missing:
        return None
    return f"the semantic cache needs {', '.join(missing)}; install the extra: radixkv[semantic]"
