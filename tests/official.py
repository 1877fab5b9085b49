"""Calls the official NAVSIM scorer (v1.1 or v2.2, whichever is importable) on a recorded scene."""

import inspect
import warnings

import numpy as np
import shapely
from navsim.common.dataclasses import Trajectory
from navsim.evaluate.pdm_score import get_trajectory_as_array, transform_trajectory
from navsim.planning.simulation.planner.pdm_planner.observation.pdm_observation import PDMObservation
from navsim.planning.simulation.planner.pdm_planner.observation.pdm_occupancy_map import PDMDrivableMap
from navsim.planning.simulation.planner.pdm_planner.scoring.pdm_scorer import PDMScorer
from navsim.planning.simulation.planner.pdm_planner.simulation.pdm_simulator import PDMSimulator
from navsim.planning.simulation.planner.pdm_planner.utils.pdm_array_representation import state_array_to_ego_state
from navsim.planning.simulation.planner.pdm_planner.utils.pdm_path import PDMPath
from nuplan.common.actor_state.agent import Agent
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
from recorded import ragged

VERSION = "v2" if "human_past_trajectory" in inspect.signature(PDMScorer.score_proposals).parameters else "v1"
SAMPLING = TrajectorySampling(num_poses=40, interval_length=0.1)


def _ego(state, time_us):
    return state_array_to_ego_state(state, TimePoint(int(time_us)), get_pacifica_parameters())


def _objects(data, step):
    present = data[f"{VERSION}_agent_valid"][:, step] & ~(data["v2_agent_removed"] & (VERSION == "v2"))
    for row in np.flatnonzero(present):
        kind, key = TrackedObjectType[data["agent_type"][row].upper()], str(data["agent_id"][row])
        box = OrientedBox(StateSE2(*data["agent_pose"][row, step]), *data["agent_size"][row], 1.0)
        metadata, velocity = SceneObjectMetadata(0, key, None, key), StateVector2D(*data["agent_velocity"][row, step])
        yield Agent(kind, box, velocity, metadata) if kind in AGENT_TYPES else StaticObject(kind, box, metadata)


def official_scorer(data):
    """A function that interpolates, tracks and scores plans in one batch, and returns their NC sub-scores."""
    ego, steps = _ego(data["ego_state"], data["start_time_us"]), data[f"{VERSION}_agent_valid"].shape[1]
    observation = PDMObservation(SAMPLING, SAMPLING, 100, 1, *[False] * (VERSION == "v2"))
    with warnings.catch_warnings(action="ignore"):  # of the missing lights, which would only slow it down
        observation.update_detections_tracks(
            [DetectionsTracks(TrackedObjects([*_objects(data, k)])) for k in range(steps)]
        )
    layers = [SemanticMapLayer[layer] for layer in data["polygon_layer"]]
    road = PDMDrivableMap(
        data["polygon_id"].tolist(), layers, np.array([*map(shapely.Polygon, ragged(data, "polygon"))])
    )
    scene = (
        observation,
        PDMPath([StateSE2(*pose) for pose in data["centerline"]]),
        data["route_lane_ids"].tolist(),
        road,
    )
    past = InterpolatedTrajectory([*map(_ego, data["ego_history"], data["ego_history_time_us"])])
    simulator, scorer = PDMSimulator(SAMPLING), PDMScorer(SAMPLING)

    def score(plans):
        trajectories = [transform_trajectory(Trajectory(plan), ego) for plan in plans]
        references = np.stack([get_trajectory_as_array(each, SAMPLING, ego.time_point) for each in trajectories])
        history = {"human_past_trajectory": past} if VERSION == "v2" else {}
        scorer.score_proposals(simulator.simulate_proposals(references, ego), *scene, **history)
        return scorer._multi_metrics[0]

    return score
