"""Conditions and sensor images for tests that have no engine."""

from collections import namedtuple

from flowsim_gym.latent.conditions import ConditionSet
from flowsim_gym.latent.scene_conditions import SceneConditions
from flowsim_gym.world.sensor import TopDownSensor

Conditions = namedtuple("Conditions", "picture agents ego cameras", defaults=[None])


def build_conditions(simulator, anchor, layout):
    return ConditionSet([SceneConditions(layout)])(simulator, anchor)


def sense(simulator, keys):
    return TopDownSensor().render(simulator, keys)["bev"]


def sense_log(scene, frames, device):
    return TopDownSensor().render_log(scene, frames, device)["bev"]
