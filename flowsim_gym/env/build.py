"""Turns the env's settings into an engine. No other code of the env opens a part by its name or path."""

from typing import Any, cast

import numpy as np
import torch

from flowsim_gym.env.actors import TRAFFIC, Actor
from flowsim_gym.env.adversary_policy import load_adversary
from flowsim_gym.env.adversary_slots import AdversarySlots
from flowsim_gym.env.engine import Engine, EpisodeRules
from flowsim_gym.env.frozen_planner import FrozenPlanner
from flowsim_gym.env.rewards import REWARDS, Reward
from flowsim_gym.env.settings import Settings, horizon_steps
from flowsim_gym.env.traffic_model import TrafficModel
from flowsim_gym.errors import InputError
from flowsim_gym.inference.backends import choose_precision, is_replayable
from flowsim_gym.latent.dataset import open_dataset
from flowsim_gym.latent.protocols import PROTOCOLS
from flowsim_gym.latent.sources import check_same_latents, open_source
from flowsim_gym.planners.base import Planner, latent_space, placed_on
from flowsim_gym.planners.compact import CompactPlanner
from flowsim_gym.planners.factory import run_factory
from flowsim_gym.planners.loading import load_planner
from flowsim_gym.progress import say_once
from flowsim_gym.sim.kernels import choose_device

# A GPU takes as long over one env's simulation as over thousands, so a few are better simulated on the CPU.
MOST_HOSTED_ENVS, MOST_HOSTED_VALUES = 32, 2**20  # the values are of all their latents, copied at each step


@torch.inference_mode(False)
def build_engine(settings: Settings, num_envs: int, autoreset: bool = False) -> Engine:
    """Open the parts that `settings` name, check that they fit together, and return an engine of them."""
    if not isinstance(num_envs, int | np.integer) or num_envs < 1:
        raise InputError(f"num_envs must be a whole number of 1 or more, not {num_envs!r}.")
    loaded, network_device = load_planner(settings.planner), choose_device(settings.device)
    device = torch.device("cpu") if _suits_the_host(settings, num_envs, loaded) else network_device
    heads = FrozenPlanner(loaded, device, network_device, choose_precision(settings.precision, network_device))
    source = open_source(settings.source, heads.planner, network_device, heads.precision)
    protocol = PROTOCOLS[settings.protocol](source, settings.later_anchors)
    dataset = open_dataset(settings.scenes, heads.planner, device, settings.hazards)
    check_same_latents(source, dataset.latents, loaded)
    policy = None if settings.adversary is None else load_adversary(settings.adversary, device)
    actors = [
        _traffic(settings.traffic, device),
        AdversarySlots(settings.adversary_slots, policy, settings.attacked_share),
    ]
    reward = REWARDS[settings.reward] if isinstance(settings.reward, str) else Reward(settings.reward)
    horizon = horizon_steps(settings.horizon_s)
    rules = EpisodeRules(
        protocol, horizon, settings.favour_failures, settings.show_memory, settings.pool_mb, autoreset, settings.tensors
    )
    if any(member.origin == "generated" for member in dataset.members) or loaded.reads_builtin_sensor:
        seen = ", seen through a synthetic sensor" * loaded.reads_builtin_sensor
        seen += " by a stand-in planner" * isinstance(loaded, CompactPlanner)
        say_once(f"FlowSim: {dataset.store.origin} scenes{seen}. These are not NAVSIM or nuScenes results.")
    return Engine(dataset, actors, source, heads, reward, num_envs, rules)


def _traffic(traffic: object, device: torch.device) -> Actor:
    if isinstance(traffic, str) and traffic in TRAFFIC:
        return TRAFFIC[traffic]
    model: Any = traffic if isinstance(traffic, TrafficModel) else run_factory(str(traffic), TrafficModel)
    if model is not traffic:
        model.name = str(traffic)
    return cast(Actor, placed_on(model, device) if isinstance(model, torch.nn.Module) else model)


def _suits_the_host(settings: Settings, num_envs: int, planner: Planner) -> bool:
    """Return whether to simulate on the CPU even where the networks run on a GPU."""
    few = num_envs <= MOST_HOSTED_ENVS and num_envs * latent_space(planner).size <= MOST_HOSTED_VALUES
    users_code = callable(settings.adversary) or callable(settings.reward) or settings.traffic not in list(TRAFFIC)
    return few and is_replayable(planner.plan) and not settings.tensors and not users_code
