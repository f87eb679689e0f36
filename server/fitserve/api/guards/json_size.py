"""Refuses JSON that would cost too much time or memory to parse, without parsing it."""

import numpy as np

MAX_DEPTH = 128
MAX_CONTAINERS = 200_000
MAX_FIELDS = 400_000
# Room for 2,048 inputs of 512 token ids, twice over.
MAX_VALUES = 2_200_000

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_BRACES_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
# Scanning in slices keeps the arrays small and lets a refusal come early.
_SLICE = 2**18


def excess(body: bytes) -> str | None:
    """The limit that `body` passes, as a sentence. Malformed JSON is left to the parser."""
    if len(body) <= MAX_FIELDS and body.count(b"[") + body.count(b"{") <= MAX_DEPTH:
        return None
    # With the escapes gone, every quote opens or closes a string.
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_BRACES_AS_BRACKETS, _NOT_STRUCTURE)
    in_string = False
    depth = containers = fields = values = 0
    for start in range(0, len(marks), _SLICE):
        part = np.frombuffer(marks[start : start + _SLICE], np.uint8)
        quoted = np.logical_xor.accumulate(part == ord('"')) ^ in_string
        in_string = bool(quoted[-1])
        part = part[~quoted]
        opens = part == ord("[")
        steps = opens.astype(np.int8) - (part == ord("]"))
        if depth + np.cumsum(steps).max(initial=0) > MAX_DEPTH:
            return f"The JSON is nested more than {MAX_DEPTH} levels deep."
        depth += int(steps.sum())
        containers += int(np.count_nonzero(opens))
        if containers > MAX_CONTAINERS:
            return f"The JSON holds more than {MAX_CONTAINERS:,} lists and objects. Split the request."
        fields += int(np.count_nonzero(part == ord(":")))
        if fields > MAX_FIELDS:
            return f"The JSON holds more than {MAX_FIELDS:,} fields. Split the request."
        values += int(np.count_nonzero(part == ord(",")))
        if values > MAX_VALUES:
            return f"The JSON holds more than {MAX_VALUES:,} values. Split the request."
    return None
