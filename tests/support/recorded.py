"""The scenes that NAVSIM's outputs were recorded on, as our scenes: three frames of history, the anchor, and 5 s."""

import numpy as np
import shapely

from flowsim_gym import score_plans
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.polyline import direction, interpolate
from flowsim_gym.scenes.roadmap import Lane, build_map
from flowsim_gym.scenes.route import build_route
from flowsim_gym.scenes.scene import assemble_scene
from support.paths import shared
from support.roads import store_of

ANCHOR, FRAMES = 3, 14
KINDS = {"vehicle": c.VEHICLE, "bicycle": c.CYCLIST, "pedestrian": c.PEDESTRIAN}


class Recordings:
    def __init__(self, folder):
        files = sorted((shared("reference/navsim") / "scenes").glob("*.npz"))
        self.data = [dict(np.load(file)) for file in files]
        self.store = store_of(folder, [recorded_scene(f.stem, d) for f, d in zip(files, self.data, strict=True)])
        earned = [self[f"{v}_reference_progress_raw"] * self[f"{v}_reference_multiplier"] for v in ("v1", "v2")]
        self.reference_m = np.stack(earned, 1)

    def __getitem__(self, key):
        return np.stack([data[key] for data in self.data])

    def score(self, **keywords):
        return score_plans(self.store, [(name, ANCHOR) for name in self.store.names], self["plans"], **keywords)


def ragged(data, name):
    return np.split(data[f"{name}_xy"], data[f"{name}_offsets"][1:-1])


def recorded_scene(name, data):
    origin = data["ego_state"][:2].round()
    shapes = np.array([shapely.make_valid(shapely.Polygon(ring - origin)) for ring in ragged(data, "polygon")])
    layer = data["polygon_layer"]
    is_lane = np.isin(layer, ["LANE", "LANE_CONNECTOR"])
    centres = dict(zip(data["lane_id"], ragged(data, "lane"), strict=True))
    ids = data["polygon_id"][is_lane].tolist()
    lanes = [Lane(centres[key] - origin, shape) for key, shape in zip(ids, shapes[is_lane], strict=True)]
    drivable = shapely.union_all(shapes[~is_lane])
    guarded = [ids.index(key) for key in data["red_light_lane_id"]]
    starts = [lanes[n].centre[:2] for n in guarded]
    states = np.zeros((len(guarded), FRAMES))
    states[:, ANCHOR:-2] = c.RED * data["red_light_active"].reshape(-1, 41)[:, ::5]
    bodies, tracks = _agents(data, origin)
    line = data["centerline"][:, :2] - origin
    return assemble_scene(
        name,
        origin=origin,
        ego=_ego(data, origin),
        bodies=bodies,
        tracks=tracks,
        route=build_route(line, 0.0),
        centre_line=line,
        route_lanes=np.flatnonzero(data["polygon_on_route"][is_lane]),
        road=build_map(lanes, drivable, intersections=shapes[layer == "INTERSECTION"]),
        drivable=drivable,
        lights=np.array(
            [[*a, np.arctan2(*(b - a)[::-1]), n] for (a, b), n in zip(starts, guarded, strict=True)]
        ).reshape(-1, 4),
        light_states=states,
    )


def _ego(data, origin):
    ego = np.zeros((FRAMES, c.EGO_COLUMNS))
    columns = [c.X, c.Y, c.HEADING, c.SPEED, c.SIDE_SPEED, c.ACCELERATION, c.SIDE_ACCELERATION]
    ego[: ANCHOR + 1, columns] = data["ego_history"][:, :7]
    ego[: ANCHOR + 1, c.LATE_S] = (data["ego_history_time_us"] - data["start_time_us"]) / 1e6 - [-1.5, -1, -0.5, 0]
    ego[:, :2] -= origin
    human, (x, y, heading) = data["plans"][0][[*range(8), 7, 7]], ego[ANCHOR, :3]
    ego[ANCHOR + 1 :, :2] = [x, y] + human[:, :1] * direction(heading) + human[:, 1:2] * direction(heading + np.pi / 2)
    ego[ANCHOR + 1 :, c.HEADING] = heading + human[:, 2]
    return ego


def _agents(data, origin):
    """From the annotated frames alone, so that holding and interpolating tracks is left to the code under test."""
    bodies, tracks = [], []
    for key in dict.fromkeys(data["agent_id"]):
        rows = np.flatnonzero(data["agent_id"] == key)
        row = rows[data["v1_agent_valid"][rows].any(1).argmax()]
        seen = np.flatnonzero(data["agent_annotated"][row])
        states = np.hstack([data["agent_pose"][row], data["agent_velocity"][row]])[5 * seen] - [*origin, 0, 0, 0]
        states[:, c.HEADING] = np.unwrap(states[:, c.HEADING])
        frames = np.arange(seen[0], seen[-1] + 1)
        bodies.append(
            [*data["agent_size"][row], KINDS.get(data["agent_type"][row], c.STATIC), *(ANCHOR + seen[[0, -1]])]
        )
        tracks.append(np.column_stack([interpolate(frames, seen, states), np.isin(frames, seen)]))
    return np.array(bodies), np.vstack(tracks)
