"""The ego's vehicle: its size, and where its axles are."""

from typing import NamedTuple

import numpy as np

from flowsim_gym.errors import InputError
from flowsim_gym.scenes import columns as c


class Vehicle(NamedTuple):
    """The ego's measurements. `Scene.vehicle` and `Window.vehicle` hold them as an array, in this order."""

    length_m: float
    width_m: float
    wheelbase_m: float
    axle_to_centre_m: float  # how far the centre of the box is ahead of the rear axle

    def as_array(self) -> np.ndarray:
        """Return the measurements as a scene holds them. (4,), float32"""
        return np.array(self, np.float32)


# nuPlan's Chrysler Pacifica, which is the default.
PACIFICA = Vehicle(c.EGO_LENGTH_M, c.EGO_WIDTH_M, c.WHEELBASE_M, c.AXLE_TO_CENTRE_M)
# nuScenes' Renault Zoe, as UniAD's planning metric sizes it. It steers like the Pacifica, around the same centre.
ZOE = PACIFICA._replace(length_m=c.ZOE_LENGTH_M, width_m=c.ZOE_WIDTH_M)
MIN_SIZE_M, MAX_LENGTH_M, MAX_WIDTH_M = 0.3, 25.0, 4.0


def make_vehicle(
    ego_length_m: float | None = None,
    ego_width_m: float | None = None,
    wheelbase_m: float | None = None,
    axle_to_centre_m: float | None = None,
) -> Vehicle:
    """Return a checked vehicle. The width defaults to the Pacifica's, and the other measurements to its proportions."""
    try:
        length, width, wheelbase, axle = (
            None if value is None else float(value)
            for value in (ego_length_m, ego_width_m, wheelbase_m, axle_to_centre_m)
        )
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"The ego's length, width and wheelbase must be numbers of metres ({error}).") from None
    if length is None:
        length = PACIFICA.length_m * (1.0 if wheelbase is None else wheelbase / PACIFICA.wheelbase_m)
    if wheelbase is None:
        wheelbase = PACIFICA.wheelbase_m * (length / PACIFICA.length_m)
    if axle is None:
        axle = PACIFICA.axle_to_centre_m * (wheelbase / PACIFICA.wheelbase_m)
    vehicle = Vehicle(length, PACIFICA.width_m if width is None else width, wheelbase, axle)
    check_vehicle(vehicle.as_array())
    return vehicle


def check_vehicle(vehicle: np.ndarray) -> None:
    """Refuse measurements (4,) that no road vehicle has."""
    length, width, wheelbase, axle = vehicle.tolist()
    for name, value, least, most in [
        ("ego_length_m", length, MIN_SIZE_M, MAX_LENGTH_M),
        ("ego_width_m", width, MIN_SIZE_M, MAX_WIDTH_M),
        ("wheelbase_m", wheelbase, length / 4, length),
        ("axle_to_centre_m", axle, 0.0, length / 2),
    ]:
        if not least <= value <= most:
            raise InputError(f"{name} must be from {least:g} to {most:g} m, not {value:g}. Give it in metres.")
