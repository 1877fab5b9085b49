"""How a planner declares its latent. Workers import this module, so it needs only Python 3.8 and torch."""

from __future__ import annotations

import math
import re
from dataclasses import asdict, dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, Dict, Mapping, Sequence, Union

import torch
from torch import Tensor

from flowsim_gym.errors import InputError

LATENT = "latent"  # an observation's key for a latent of one part, and the start of each key for one of several
FARTHEST_M = 1000.0


@dataclass(frozen=True)
class Grid:
    """A top-down map of features around the ego, of shape (channels, rows, columns).

    Rows run ahead from `x_m[0]` to `x_m[1]`, and columns to the left from `y_m[0]` to `y_m[1]`. Those are the grid's
    outer edges, in metres from the rear axle.
    """

    kind: ClassVar[str] = "grid"
    channels: int
    rows: int
    columns: int
    x_m: tuple[float, float] = (-32.0, 32.0)
    y_m: tuple[float, float] = (-32.0, 32.0)

    def __post_init__(self) -> None:
        _take_counts(self, "channels", "rows", "columns")
        for name in ("x_m", "y_m"):
            ends = _numbers(getattr(self, name), 2)
            if ends is None or not -FARTHEST_M <= ends[0] < ends[1] <= FARTHEST_M:
                raise InputError(
                    f"A Grid's {name} must be its lower and upper edge in metres, such as (-32, 32), "
                    f"not {getattr(self, name)!r}."
                )
            object.__setattr__(self, name, ends)

    @classmethod
    def square(cls, shape: Sequence[int], reach_m: float, ahead_m: float = 0.0) -> Grid:
        """Return the grid that reaches `reach_m` to each side of a centre `ahead_m` in front of the rear axle."""
        channels, rows, columns = shape
        return cls(channels, rows, columns, (ahead_m - reach_m, ahead_m + reach_m), (-reach_m, reach_m))

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.rows, self.columns

    image_shape = shape

    def as_image(self, latent: Tensor) -> Tensor:
        """Return a batch as networks read it, which for a grid changes nothing. (batch, *image_shape)"""
        return latent

    def from_image(self, image: Tensor) -> Tensor:
        return image


@dataclass(frozen=True)
class Views:
    """Image features of one or more cameras, of shape (cameras, channels, rows, columns).

    Rows run down the image, and columns to its right. `cameras` are names in the store's calibration. `crop` is the
    part of the image that the features cover, as (left, top, right, bottom) in shares of its width and height. Give
    one crop for all cameras, or one for each. It may reach beyond 0 and 1 where the image is padded.
    """

    kind: ClassVar[str] = "views"
    cameras: tuple[str, ...]
    channels: int
    rows: int
    columns: int
    crop: tuple[Any, ...] = (0.0, 0.0, 1.0, 1.0)

    def __post_init__(self) -> None:
        _take_counts(self, "channels", "rows", "columns")
        names = tuple(self.cameras) if isinstance(self.cameras, (tuple, list)) else ()
        if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise InputError(f'The cameras of Views must be different names, as in ("front",), not {self.cameras!r}.')
        shared = _numbers(self.crop, 4)
        own = self.crop if isinstance(self.crop, (tuple, list)) and not shared else [shared] * len(names)
        crops = [_numbers(crop, 4) for crop in own]
        if len(crops) != len(names) or not all(c and -1 <= c[0] < c[2] <= 2 and -1 <= c[1] < c[3] <= 2 for c in crops):
            raise InputError(
                "The crop of Views must be (left, top, right, bottom) in shares of the image, not pixels, such as "
                f"(0, 0.25, 1, 1), or one such for each camera; {self.crop!r} is not."
            )
        object.__setattr__(self, "cameras", names)
        object.__setattr__(self, "crop", crops[0] if len(set(crops)) == 1 else tuple(crops))

    @property
    def crops(self) -> tuple[tuple[float, ...], ...]:
        """Return the crop of each camera."""
        return self.crop if isinstance(self.crop[0], tuple) else (self.crop,) * len(self.cameras)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.cameras), self.channels, self.rows, self.columns

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return self.channels, self.rows, len(self.cameras) * self.columns

    def as_image(self, latent: Tensor) -> Tensor:
        """Return a batch as networks read it, with the cameras side by side. (batch, *image_shape)"""
        return latent.permute(0, 2, 3, 1, 4).flatten(3)

    def from_image(self, image: Tensor) -> Tensor:
        return image.unflatten(3, (-1, self.columns)).permute(0, 3, 1, 2, 4).contiguous()


@dataclass(frozen=True)
class Tokens:
    """Feature vectors that have no place in the world, of shape (count, width)."""

    kind: ClassVar[str] = "tokens"
    count: int
    width: int

    def __post_init__(self) -> None:
        _take_counts(self, "count", "width")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count, self.width

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return self.width, self.count, 1

    def as_image(self, latent: Tensor) -> Tensor:
        """Return a batch as networks read it, as one column whose order means nothing. (batch, *image_shape)"""
        return latent.transpose(1, 2)[..., None]

    def from_image(self, image: Tensor) -> Tensor:
        return image[..., 0].transpose(1, 2).contiguous()


Part = Union[Grid, Views, Tokens]
LatentSpec = Union[Part, Mapping[str, Part]]
Latent = Union[Tensor, Dict[str, Tensor]]  # as a planner's `encode` returns it, and as its `decode` takes it
PART_KINDS = {kind.kind: kind for kind in (Grid, Views, Tokens)}


class LatentSpace:
    """Converts a declared latent between the forms that stores, networks, planners and observations use.

    Stores, the pool and the engine hold any latent as one *packed* tensor, so that it costs one read and one copy.
    A single part keeps its own shape there. Several are flattened and laid end to end, in the order of their names.
    """

    def __init__(self, spec: LatentSpec) -> None:
        self.named = isinstance(spec, Mapping)
        parts: Any = spec if self.named else {LATENT: spec}
        if not parts or not all(isinstance(part, (Grid, Views, Tokens)) for part in parts.values()):
            raise InputError(f"latent_spec must be a Grid, Views or Tokens, or a flat dict of them, not {spec!r}.")
        for name in parts:
            if not isinstance(name, str) or not re.fullmatch(r"\w+", name):
                raise InputError(f"A part of a latent cannot be called {name!r}. Use letters, digits and _.")
        self.parts: dict[str, Part] = {name: parts[name] for name in sorted(parts)}
        self._sizes = [math.prod(part.shape) for part in self.parts.values()]
        self.size, self._single = sum(self._sizes), len(parts) == 1
        self.shape = next(iter(self.parts.values())).shape if self._single else (self.size,)
        self.observation_keys = {name: LATENT if self._single else f"{LATENT}_{name}" for name in self.parts}
        self.observation_shapes = {self.observation_keys[name]: part.shape for name, part in self.parts.items()}

    def __str__(self) -> str:
        return str(self.spec)

    @property
    def spec(self) -> LatentSpec:
        return self.parts if self.named else self.parts[LATENT]

    @property
    def cameras(self) -> list[str]:
        """Return the cameras of all the `Views`, in the order in which conditions list their calibration."""
        views = (part for part in self.parts.values() if isinstance(part, Views))
        return list(dict.fromkeys(camera for part in views for camera in part.cameras))

    @property
    def top_down(self) -> Grid | None:
        """Return the first part that is a `Grid`, if there is one."""
        return next((part for part in self.parts.values() if isinstance(part, Grid)), None)

    def split(self, packed: Tensor) -> dict[str, Tensor]:
        """Return a view of each part of a packed batch, by name."""
        if self._single:
            return dict.fromkeys(self.parts, packed)
        pieces = zip(self.parts.items(), packed.split(self._sizes, 1))
        return {name: piece.reshape(-1, *part.shape) for (name, part), piece in pieces}

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Pack batches of the parts, given in the order of `self.parts`."""
        return parts[0] if self._single else torch.cat([part.flatten(1) for part in parts], 1)

    def unpack(self, packed: Tensor) -> Any:
        """Return a packed batch as planners and predictors take it."""
        return {name: part.contiguous() for name, part in self.split(packed).items()} if self.named else packed

    def pack(self, latent: Latent, maker: str, rows: int | None = None) -> Tensor:
        """Pack the batch that `maker` returned, or say how it differs from the declaration."""
        given: Any = latent if self.named else {LATENT: latent}
        if (
            not isinstance(given, Mapping)
            or set(given) != set(self.parts)
            or not all(map(torch.is_tensor, given.values()))
        ):
            raise InputError(
                f"{maker} returned {_outline(latent)}, but the planner declares {self}. Make the two agree: "
                "a dict of tensors needs a latent_spec that is a dict with the same names."
            )
        for name, part in self.parts.items():
            rows = len(given[name]) if rows is None and given[name].ndim else rows
            if given[name].shape != (rows, *part.shape):
                raise InputError(
                    f"{maker} returned {f'the part {name!r}' if self.named else 'a latent'} with the shape "
                    f"{tuple(given[name].shape)}, but a batch of {rows} of the declared {part} has the shape "
                    f"{(rows, *part.shape)}. Make the two agree, through the planner's latent_spec or latent_shape."
                )
        return self.join([given[name] for name in self.parts])

    def as_images(self, latent: Any) -> list[Tensor]:
        """Return each part of a planner's latent as networks read it. (batch, C, H, W) each"""
        return [part.as_image(latent[name] if self.named else latent) for name, part in self.parts.items()]

    def from_images(self, images: Sequence[Tensor]) -> Any:
        parts = {name: part.from_image(image) for (name, part), image in zip(self.parts.items(), images)}
        return parts if self.named else parts[LATENT]

    def to_observation(self, packed: Tensor) -> dict[str, Tensor]:
        """Return a copy of each part of a packed batch, under its key in an observation."""
        parts = self.split(packed).items()
        return {self.observation_keys[name]: part.clone(memory_format=torch.contiguous_format) for name, part in parts}

    def from_observation(self, observation: Mapping[str, Tensor]) -> Any:
        """Return an observation's latent as planners take it."""
        parts = {name: observation[key] for name, key in self.observation_keys.items()}
        return parts if self.named else parts[LATENT]

    def to_json(self) -> dict[str, Any]:
        parts = {name: {"kind": part.kind, **asdict(part)} for name, part in self.parts.items()}
        return {"named": self.named, "parts": parts}

    @classmethod
    def from_json(cls, described: Mapping[str, Any]) -> LatentSpace:
        parts = {
            name: PART_KINDS[fields["kind"]](**{key: value for key, value in fields.items() if key != "kind"})
            for name, fields in described["parts"].items()
        }
        return cls(parts if described["named"] else parts[LATENT])


def _take_counts(part: Part, *names: str) -> None:
    """Refuse any of these fields that is not a positive whole number, and store the others as plain ints."""
    for name in names:
        count = getattr(part, name)
        if not isinstance(count, Integral) or int(count) < 1:
            raise InputError(f"The {name} of {type(part).__name__} must be a whole number of 1 or more, not {count!r}.")
        object.__setattr__(part, name, int(count))


def _numbers(values: Any, count: int) -> tuple[float, ...] | None:
    """Return `values` as floats, or None unless they are a sequence of `count` numbers."""
    fits = isinstance(values, (tuple, list)) and len(values) == count and all(isinstance(v, Real) for v in values)
    return tuple(map(float, values)) if fits else None


def _outline(latent: Any) -> str:
    if isinstance(latent, Mapping):
        return f"a dict of { {name: type(value).__name__ for name, value in latent.items()} }"
    return f"a {type(latent).__name__}"
