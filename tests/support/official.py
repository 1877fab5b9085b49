"""Calls the official NAVSIM scorer (v1.1 or v2.2, whichever is importable) on a recorded scene."""

import numpy as np
import shapely
from navsim.planning.simulation.planner.pdm_planner.observation.pdm_occupancy_map import PDMDrivableMap
from navsim.planning.simulation.planner.pdm_planner.utils.pdm_array_representation import state_array_to_ego_state
from nuplan.common.actor_state.state_representation import TimePoint
from nuplan.common.actor_state.vehicle_parameters import get_pacifica_parameters
from nuplan.common.maps.maps_datatypes import SemanticMapLayer

from flowsim_gym.bench.official import VERSION, scorer_of, tracked
from support.recorded import ragged


def _ego(state, time_us):
    return state_array_to_ego_state(state, TimePoint(int(time_us)), get_pacifica_parameters())


def _objects(data, step):
    present = data[f"{VERSION}_agent_valid"][:, step] & ~(data["v2_agent_removed"] & (VERSION == "v2"))
    for row in np.flatnonzero(present):
        pose, size, velocity = data["agent_pose"][row, step], data["agent_size"][row], data["agent_velocity"][row, step]
        yield tracked(data["agent_type"][row].upper(), str(data["agent_id"][row]), pose, size, velocity)


def official_scorer(data):
    objects = [[*_objects(data, step)] for step in range(data[f"{VERSION}_agent_valid"].shape[1])]
    layers = [SemanticMapLayer[layer] for layer in data["polygon_layer"]]
    road = PDMDrivableMap(
        data["polygon_id"].tolist(), layers, np.array([*map(shapely.Polygon, ragged(data, "polygon"))])
    )
    ego, past = (
        _ego(data["ego_state"], data["start_time_us"]),
        [*map(_ego, data["ego_history"], data["ego_history_time_us"])],
    )
    return scorer_of(ego, past, objects, data["centerline"], data["route_lane_ids"].tolist(), road)
