"""Explains why no episode can start in a scene."""

import numpy as np
import shapely

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.roadmap import polygon_shapes
from flowsim_gym.scenes.route import locate
from flowsim_gym.scenes.scene import ROUTE_END_M, ROUTE_REACH_M, Scene, ego_boxes, in_contact


def why_no_anchors(scene: Scene) -> str:
    """Return a sentence that says what rules out the scene's frames as anchors, and at how many frames each holds."""
    road = shapely.STRtree(
        polygon_shapes(scene.road, scene.road.polygons[scene.road.polygons[:, c.LAYER] == c.DRIVABLE])
    )
    corners = shapely.points(ego_boxes(scene.ego, scene.vehicle).reshape(-1, 2))
    on_road = np.isin(np.arange(len(corners)), road.query(corners, "intersects")[0]).reshape(-1, 4).all(1)
    along, aside = locate(scene.route, scene.ego)
    causes = {
        "the ego's box is partly off the drivable area": ~on_road,
        "the ego's box touches another": in_contact(scene.ego, scene.bodies, scene.tracks, scene.vehicle),
        "an edited agent touches the ego": np.isin(np.arange(len(scene.ego)), scene.overlay.spoiled),
        f"the ego is {ROUTE_REACH_M / 2:g} m or more from its route": aside >= ROUTE_REACH_M / 2,
        f"the route ends within {2 * ROUTE_END_M:g} m": along >= len(scene.route) - 2 * ROUTE_END_M,
    }
    rest = "the split does not list the frame" if len(scene.recording.tokens) else "the log has a long gap"
    causes[rest] = ~np.any(list(causes.values()), 0)
    counts = sorted(((int(frames.sum()), cause) for cause, frames in causes.items() if frames.any()), reverse=True)
    return f"Of its {len(scene.ego)} frames, {'; '.join(f'at {count} {cause}' for count, cause in counts)}."
