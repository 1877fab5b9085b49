"""The ego's dimensions, as kernels use them. A `vehicle` is a window's: length, width, wheelbase and axle to centre."""

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.geometry import Box, pose_of
from flowsim_gym.sim.kernels import inlined
from flowsim_gym.sim.rows import Row

# In metres: the length, the width, and how far the centre and the front bumper are ahead of the rear axle.
type Outline = tuple[float, float, float, float]
CENTRE, NOSE = 2, 3
PACIFICA_NOSE_M = c.AXLE_TO_CENTRE_M + c.EGO_LENGTH_M / 2


@inlined
def ego_box(ego: Row[c.Ego], vehicle: Row[c.EgoVehicle]) -> Box:
    x, y, cos, sin = pose_of(ego)
    centre_m = vehicle[c.AXLE_TO_CENTRE]
    return Box(x + centre_m * cos, y + centre_m * sin, cos, sin, vehicle[c.LENGTH] / 2, vehicle[c.WIDTH] / 2)


@inlined
def planning_outline(vehicle: Row[c.EgoVehicle]) -> Outline:
    """Return the outline that the expert keeps clear and that adversaries aim at.

    It is the vehicle's own, except that nuScenes' Zoe is driven with the clearances that NAVSIM gives its Pacifica.
    """
    length_m, width_m, centre_m = vehicle[c.LENGTH], vehicle[c.WIDTH], vehicle[c.AXLE_TO_CENTRE]
    if length_m == c.ZOE_LENGTH_M and width_m == c.ZOE_WIDTH_M and centre_m == c.AXLE_TO_CENTRE_M:
        length_m, width_m = c.EGO_LENGTH_M, c.EGO_WIDTH_M
    return length_m, width_m, centre_m, centre_m + length_m / 2


@inlined
def extra_nose_m(vehicle: Row[c.EgoVehicle]) -> float:
    """Return how much farther ahead of its rear axle the vehicle reaches than the Pacifica, which margins were chosen
    for.
    """
    return max(vehicle[c.AXLE_TO_CENTRE] + vehicle[c.LENGTH] / 2 - PACIFICA_NOSE_M, 0.0)
