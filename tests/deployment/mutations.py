"""Seeded mutations for fuzzing. FEDRT_FUZZ=50 multiplies every iteration count by 50."""

import copy
import os
import random

EDGE_CASE_NUMBERS = [
    0,
    1,
    -1,
    2,
    10**9,
    2**64,
    0.5,
    5e-324,
    1e-200,
    1e-30,
    1e30,
    -1e38,
    1e308,
    float("nan"),
]
EDGE_CASE_STRINGS = [
    "",
    "all",
    "\0",
    "../x",
    "<b>{{7*7}}",
    "=1",
    "\x1b[2J",
    "\ud800",
    "ü" * 100,
    "x" * 5000,
]


def iter_seeded_rngs(count):
    for seed in range(count * int(os.environ.get("FEDRT_FUZZ", "1"))):
        yield random.Random(seed)


def corrupt_bytes(content, rng):
    """Truncate `content`, or replace, drop or repeat a few of its bytes."""
    start = rng.randrange(len(content) + 1)
    end = rng.choice([start, start + 1, start + 8, len(content)])
    replacement = rng.choice(
        [b"", rng.randbytes(1), rng.randbytes(8), content[start:end] * 2, b"9"]
    )
    return content[:start] + replacement + content[end:]


def mutate_json(value, rng):
    """Return a copy of `value` with a few mutations, most of which preserve the type."""
    root = [copy.deepcopy(value)]
    for _ in range(rng.choice([1, 1, 2, 4])):
        parent, key = root, 0
        while isinstance(child := parent[key], dict | list) and child and rng.random() < 0.93:
            keys = list(child) if isinstance(child, dict) else range(len(child))
            parent, key = child, rng.choice(keys)
        if parent is not root and rng.random() < 0.1:
            del parent[key]
        else:
            parent[key] = _choose_replacement(parent[key], rng)
    return root[0]


def _choose_replacement(value, rng):
    match value:
        case _ if rng.random() < 0.1:
            return rng.choice([None, [], {}, True, 1, "x", [value]])
        case bool():
            return not value
        case int() | float():
            return rng.choice(EDGE_CASE_NUMBERS)
        case list():
            return rng.choice([value[1:], value[:1], value[::-1], value * 2])
        case dict():
            return {rng.choice(EDGE_CASE_STRINGS): item for item in value.values()}
    return rng.choice(EDGE_CASE_STRINGS)
