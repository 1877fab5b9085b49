"""A signature of what an encoder computes, which tells when it has changed although its weights have not.

A fingerprint covers weights alone. A signature holds a short sketch of the latent of a made-up input, so comparing it
costs one call of `encode` and needs no sensor files.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.errors import MismatchError, WorkerError
from flowsim_gym.planners.base import Planner, Tensors, encode_packed, latent_space, placed_on

SKETCH_VALUES = 64
MOST_KEPT_VALUES = 256  # an input this small is calibration or the like, for which made-up values would not be valid
# As shares of a latent's spread. On a GPU, an encoder may run in bfloat16, which alone moves a ResNet-18's by 2%.
TOLERANCES = {"cpu": 0.01, "cuda": 0.05}
# A planner may be loaded without its encoder, or without the packages, the files or the memory that its encoder needs.
CANNOT_ENCODE = (NotImplementedError, ImportError, OSError, MemoryError, torch.OutOfMemoryError, WorkerError)

type Sketch = list[list[float]]  # for each part of a latent, its spread and then sums of its values with random signs


class Signature(NamedTuple):
    """Records what an encoder computed, in JSON's types, so that latents and predictors can store it."""

    device: str  # on which it was taken, "cpu" or "cuda"
    inputs: dict[str, dict[str, Any]]  # the type and the shape of each of `encode`'s inputs, and its range or values
    made_up: Sketch | None  # of the latent of made-up inputs like those, unless the encoder takes no such inputs
    frame: str  # which names one logged frame
    logged: Sketch  # of that frame's latent
    noise: float  # the distance between two encodings of that frame


def take_signature(planner: Planner, inputs: Tensors, frame: str, latents: Sequence[Tensor]) -> Signature:
    """Sign an encoder, given its `inputs` at one logged frame and two packed `latents` of them, as batches of one."""
    described, device = {name: _describe(values) for name, values in inputs.items()}, latents[0].device
    logged, again = (sketch(planner, latent) for latent in latents)
    try:
        made_up = _sketch_of_made_up(planner, described, device) if inputs else None
    except Exception:  # an encoder may rightly refuse inputs that no sensor could give
        made_up = None
    finite = made_up is not None and np.isfinite(made_up).all()
    return Signature(device.type, described, made_up if finite else None, frame, logged, distance(again, logged))


def check_signature(planner: Planner, signature: Signature, device: torch.device, made: str, cure: str) -> bool:
    """Refuse a planner whose `encode` differs from the signed one, and return whether that could be told.

    `made` says when the signature was taken, and `cure` what to do about a difference.
    """
    if signature.made_up is None:
        return False
    attempts = (_sketch_of_made_up(placed_on(planner, device), signature.inputs, device) for _ in range(2))
    # On another kind of device, any error may only mean that the encoder does not run there.
    excused = CANNOT_ENCODE if signature.device == device.type else Exception
    return check_sketch(planner, signature.made_up, attempts, tolerance(signature, device), made, cure, excused)


def check_sketch(
    planner: Planner, expected: Sketch, attempts: Iterable[Sketch], allowed: float, made: str, cure: str, excused: Any
) -> bool:
    """Refuse unless one of the `attempts` to compute a latent again is near `expected`.

    An encoder that draws noise is allowed to differ by a few times as much as its first two attempts do. If it raises
    an error of an `excused` type, nothing can be told, and the result is False.
    """
    changed = f"Planner {planner.name} no longer encodes as it did when {made}, although its fingerprint is the same"
    found: list[Sketch] = []
    try:
        for attempt in attempts:
            found.append(attempt)
            if distance(attempt, expected) <= allowed:
                return True
    except excused:
        return False
    except Exception as error:
        raise MismatchError(f"{changed}: on the inputs that it took then, it raises {error!r:.300}. {cure}") from error
    if not (apart := min(distance(attempt, expected) for attempt in found)) <= 3 * distance(*found[:2]):
        raise MismatchError(
            f"{changed}: a latent differs by {apart:.0%} of its spread. Has its preprocessing changed? {cure}"
        )
    return True


def tolerance(signature: Signature | None, device: torch.device) -> float:
    """Return how far a latent that is computed on `device` may be from one of the signed encoder."""
    return TOLERANCES["cpu" if signature and signature.device == device.type == "cpu" else "cuda"]


def sketch(planner: Planner, latent: Tensor) -> Sketch:
    """Reduce a packed latent to a few numbers, which keep its distance from other latents (a count sketch)."""
    sketches = []
    for part in latent_space(planner).split(latent).values():
        values = part.double().cpu().numpy().ravel()
        codes = np.random.RandomState(0).randint(2 * SKETCH_VALUES, size=len(values))  # NumPy never changes this stream
        sums = np.bincount(codes // 2, values * (codes % 2 * 2 - 1), SKETCH_VALUES) / math.sqrt(len(values))
        # Values far from 0 are rounded more coarsely than their spread would suggest.
        sketches.append([max(float(values.std()), 0.3 * abs(float(values.mean())), 1e-4), *sums.tolist()])
    return sketches


def distance(found: Sketch, expected: Sketch) -> float:
    """Estimate the root mean square difference of two latents as a share of their spread, in the worst part."""
    if len(found) != len(expected):
        return math.inf
    return max(math.dist(ours[1:], theirs[1:]) / theirs[0] for ours, theirs in zip(found, expected, strict=True))


@torch.no_grad()
def _sketch_of_made_up(planner: Planner, described: dict[str, dict[str, Any]], device: torch.device) -> Sketch:
    inputs = {name: _make_up(described[name], seed).to(device) for seed, name in enumerate(sorted(described))}
    return sketch(planner, encode_packed(planner, inputs))


def _describe(values: Tensor) -> dict[str, Any]:
    described = {"dtype": str(values.dtype).removeprefix("torch."), "shape": list(values.shape)}
    if values.numel() <= MOST_KEPT_VALUES:
        return described | {"values": values.flatten().tolist()}
    return described | {"range": [float(end) for end in values.float().nan_to_num(0, 0, 0).aminmax()]}


def _make_up(described: dict[str, Any], seed: int) -> Tensor:
    """Return waves from coarse to fine along every axis, which no flip, crop, blur or swap of channels leaves alike."""
    shape, dtype = described["shape"], getattr(torch, described["dtype"])
    if "values" in described:
        return torch.tensor(described["values"], dtype=dtype).view(shape)
    rng, (low, high), waves = np.random.RandomState(seed), described["range"], torch.zeros(shape)
    for radians in (3, 10, 40, 400):
        phases = [torch.tensor(rng.uniform(0, 6) + np.linspace(0, radians * rng.uniform(0.5, 1), n)) for n in shape]
        waves += sum(torch.meshgrid([phase.float() for phase in phases], indexing="ij")).sin()  # type: ignore[union-attr]
    made_up = low + (high - low) * (0.5 + waves / 8)
    return (made_up if dtype.is_floating_point else made_up.round()).to(dtype)
