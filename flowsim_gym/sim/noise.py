"""Random numbers as pure functions of a key, so that they never depend on an item's place in a batch."""

from flowsim_gym.sim.kernels import scalar

WORD = 0xFFFFFFFF


@scalar
def mix(key: int, value: int) -> int:
    """Return a new 32-bit key from a key and an integer. No product overflows 64 bits, so Python and kernels agree."""
    key = ((key & WORD) * 0x2C1B3C6D + (value & WORD) + 0x9E3779B9) & WORD
    key = ((key ^ (key >> 16)) * 0x21F0AAAD) & WORD
    key = ((key ^ (key >> 15)) * 0x735A2D97) & WORD
    return key ^ (key >> 15)


@scalar
def uniform(key: int, draw: int) -> float:
    """Return a key's random number for this `draw`, which is uniform in [0, 1)."""
    return mix(key, draw) / (WORD + 1)


@scalar
def jitter(key: int, draw: int) -> float:
    """Return a key's random number for this `draw`, from a triangular distribution with mean 0 and variance 1."""
    bits = mix(key, draw)
    return ((bits >> 16) - (bits & 0xFFFF)) * (6**0.5 / 0x10000)
