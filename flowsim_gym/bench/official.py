"""Calls the official NAVSIM scorer (v1.1 or v2.2, whichever is importable) on one of our scenes."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import shapely
from navsim.common.dataclasses import Trajectory
from navsim.evaluate.pdm_score import get_trajectory_as_array, transform_trajectory
from navsim.planning.simulation.planner.pdm_planner.observation.pdm_observation import PDMObservation
from navsim.planning.simulation.planner.pdm_planner.observation.pdm_occupancy_map import PDMDrivableMap
from navsim.planning.simulation.planner.pdm_planner.scoring.pdm_scorer import PDMScorer
from navsim.planning.simulation.planner.pdm_planner.simulation.pdm_simulator import PDMSimulator
from navsim.planning.simulation.planner.pdm_planner.utils.pdm_path import PDMPath
from nuplan.common.actor_state.agent import Agent
from nuplan.common.actor_state.ego_state import EgoState
from nuplan.common.actor_state.oriented_box import OrientedBox
from nuplan.common.actor_state.scene_object import SceneObjectMetadata
from nuplan.common.actor_state.state_representation import StateSE2, StateVector2D, TimePoint
from nuplan.common.actor_state.static_object import StaticObject
from nuplan.common.actor_state.tracked_objects import TrackedObjects
from nuplan.common.actor_state.tracked_objects_types import AGENT_TYPES, TrackedObjectType
from nuplan.common.actor_state.vehicle_parameters import get_pacifica_parameters
from nuplan.common.maps.maps_datatypes import SemanticMapLayer
from nuplan.planning.simulation.observation.observation_type import DetectionsTracks
from nuplan.planning.simulation.trajectory.interpolated_trajectory import InterpolatedTrajectory
from nuplan.planning.simulation.trajectory.trajectory_sampling import TrajectorySampling

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.polyline import headings, interpolate
from flowsim_gym.scenes.scene import Scene
from flowsim_gym.scenes.window import SCORED_FRAMES, Window, cut_window
from flowsim_gym.sim.tracker import SUBSTEPS

VERSION = "v2" if "human_past_trajectory" in inspect.signature(PDMScorer.score_proposals).parameters else "v1"
SAMPLING = TrajectorySampling(num_poses=40, interval_length=0.1)
HISTORY = 3  # frames
TYPES = {c.VEHICLE: "VEHICLE", c.CYCLIST: "BICYCLE", c.PEDESTRIAN: "PEDESTRIAN", c.STATIC: "GENERIC_OBJECT"}
LAYERS = {c.DRIVABLE: "ROADBLOCK", c.INTERSECTION: "INTERSECTION", c.OTHER_LANE: "LANE", c.ROUTE_LANE: "LANE"}


Scorer = Callable[[np.ndarray], np.ndarray]


def official_scorer(scene: Scene, frame: int) -> Scorer:
    """Return the official scorer, set up for a frame of one of our scenes."""
    window = cut_window(scene, frame - HISTORY, frame + SCORED_FRAMES + 1)
    egos = [_ego(state, at) for at, state in enumerate(window.ego[: HISTORY + 1].astype(float))]
    objects = [[*_objects(window, HISTORY + step / SUBSTEPS)] for step in range(41 if VERSION == "v2" else 51)]
    polygons = window.polygons.astype(int)
    edges = (window.edges[start:stop].reshape(-1, 2, 2) for start, stop in polygons[:, c.EDGE_START : c.EDGE_STOP + 1])
    shapes = shapely.build_area([shapely.multilinestrings(each) for each in edges])
    layers = [SemanticMapLayer[LAYERS[layer]] for layer in polygons[:, c.LAYER]]
    road = PDMDrivableMap(list(map(str, range(len(shapes)))), layers, shapes)
    line = window.centre_line[:, :2].astype(float)
    route = list(map(str, np.flatnonzero(polygons[:, c.LAYER] == c.ROUTE_LANE)))
    return scorer_of(egos[-1], egos, objects, np.column_stack([line, headings(line)]), route, road)


def scorer_of(ego: Any, past: list[Any], objects: list[Any], line: np.ndarray, route: list[str], road: Any) -> Scorer:
    """Return a function that interpolates, tracks and scores a batch of plans, and gives their NC sub-scores.

    It scores one version, on a scene that is ready in memory, without lights, the reference or the human filter.
    """
    observation = PDMObservation(SAMPLING, SAMPLING, 100, 1, *[False] * (VERSION == "v2"))
    with warnings.catch_warnings(action="ignore"):  # of the missing lights
        observation.update_detections_tracks([DetectionsTracks(TrackedObjects(each)) for each in objects])
    path = PDMPath([StateSE2(*pose) for pose in line])
    history = {"human_past_trajectory": InterpolatedTrajectory(past)} if VERSION == "v2" else {}
    simulator, scorer = PDMSimulator(SAMPLING), PDMScorer(SAMPLING)

    def score(plans: np.ndarray) -> np.ndarray:
        trajectories = [transform_trajectory(Trajectory(plan), ego) for plan in plans]
        references = np.stack([get_trajectory_as_array(each, SAMPLING, ego.time_point) for each in trajectories])
        scorer.score_proposals(simulator.simulate_proposals(references, ego), observation, path, route, road, **history)
        return scorer._multi_metrics[0]

    return score


def _ego(state: np.ndarray, frame: int) -> EgoState:
    velocity, acceleration = StateVector2D(state[c.SPEED], 0), StateVector2D(state[c.ACCELERATION], 0)
    time = TimePoint(int(1e6 * c.FRAME_S * frame))
    return EgoState.build_from_rear_axle(
        StateSE2(*state[:3]), velocity, acceleration, 0, time, get_pacifica_parameters()
    )


def _objects(window: Window, at: float) -> Iterator[Any]:
    for row in np.flatnonzero((window.bodies[:, c.FIRST] <= at) & (at <= window.bodies[:, c.LAST])):
        body, track = window.bodies[row].astype(float), window.tracks[row, int(at) : int(at) + 2].astype(float)
        track[:, c.HEADING] = np.unwrap(track[:, c.HEADING])
        pose = interpolate(np.array([at % 1]), np.arange(len(track)), track)[0]
        yield tracked(TYPES[int(body[c.KIND])], str(row), pose[:3], body[:2], pose[c.VX : c.VY + 1])


def tracked(type_name: str, key: str, pose: np.ndarray, size: np.ndarray, velocity: np.ndarray) -> Any:
    kind, box = TrackedObjectType[type_name], OrientedBox(StateSE2(*pose), *size, 1.0)
    metadata = SceneObjectMetadata(0, key, None, key)
    return (
        Agent(kind, box, StateVector2D(*velocity), metadata)
        if kind in AGENT_TYPES
        else StaticObject(kind, box, metadata)
    )
