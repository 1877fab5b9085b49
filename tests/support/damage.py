"""Seeded damage to files, and to the nested values in them."""

import copy
import math
import os
import random
from contextlib import contextmanager

import numpy as np

ROUNDS = int(os.environ.get("FLOWSIM_FUZZ_ROUNDS", "1"))  # 50 make a long campaign
ODD_VALUES = [math.nan, math.inf, -math.inf, 1e30, 10**30, 1e8, 5e4, -1, 0, 0.5, None, True, "", "text", [], [[]], {}]


def cases(count):
    """Random generators. Each prints its seed, which pytest shows if the case fails."""
    for seed in range(count * ROUNDS):
        print("case", seed)
        yield random.Random(seed)


def torn(content, rng):
    """As a failed copy or a bad disk leaves a file. Headers and footers are hit far more often than their share."""
    size = len(content)
    near = int(size ** rng.random()) - 1
    at, count = rng.choice([near, size - 1 - near, rng.randrange(size)]), int(4096 ** rng.random())
    before, after = content[:at], content[at:]
    how, result = rng.choice(
        [
            ("cut", before),
            ("zeroed", (before + bytes(count) + after[count:])[:size]),
            ("scrambled", (before + rng.randbytes(count) + after[count:])[:size]),
            ("shortened", before + after[count:]),
            ("stuttering", before + after[:count] + after),
            *3 * [("one bit flipped", before + bytes([after[0] ^ 1 << rng.randrange(8)]) + after[1:])],
        ]
    )
    print(how, "at", at, "of", size)
    return result


def altered(value, rng, path=()):
    """A copy in which one part is replaced, dropped, or a duplicate of another. Each key is as likely as the next."""
    if isinstance(value, np.ndarray):
        parts = altered(value.tolist(), rng, path)
        try:
            return np.array(parts)
        except ValueError:
            return parts
    value = copy.copy(list(value) if isinstance(value, tuple) else value)
    keys = list(value) if isinstance(value, dict) else range(len(value))
    key, how = rng.choice(keys), rng.random()
    if isinstance(value[key], dict | list | tuple | np.ndarray) and len(value[key]) and rng.random() < 0.85:
        value[key] = altered(value[key], rng, (*path, key))
    elif how < 0.15:
        del value[key]
        print("dropped", *path, key)
    elif how < 0.35:
        value[key] = value[other := rng.choice(keys)]
        print("copied to", *path, key, "from", other)
    else:
        value[key] = rng.choice(ODD_VALUES)
        print("set", *path, key, "to", repr(value[key]))
    return value


@contextmanager
def replaced(path, content):
    """By another file, since the old one may be mapped, or have other names."""
    old = path.read_bytes()
    print("in", path.name)
    path.unlink()
    path.write_bytes(content)
    try:
        yield
    finally:
        path.unlink()
        path.write_bytes(old)
