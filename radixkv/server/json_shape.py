"""Limits the nesting and the size of JSON text before anything parses it."""

import numpy as np

MOST_NESTING = 100
MOST_VALUES = 1_000_000  # strings, lists and objects; numbers are cheap to parse

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def check_shape(text: bytes) -> int:
    """Returns how deep the text nests, or raises ValueError. Text that is not JSON is left to its parser."""
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_STEPS, _NOT_STRUCTURE)
    strings = marks.count(b'"') // 2
    brackets = b"".join(marks.split(b'"')[::2]) if strings <= MOST_VALUES else b""
    if strings + len(brackets) // 2 > MOST_VALUES:
        raise ValueError(f"the JSON has more than {MOST_VALUES:,} strings, lists and objects")
    depth = int(np.frombuffer(brackets, np.int8).cumsum().max(initial=0))
    if depth > MOST_NESTING:
        raise ValueError(f"the JSON is nested more than {MOST_NESTING} levels deep")
    return depth
