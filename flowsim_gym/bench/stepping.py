"""A step through each interface that users call, with the planner planning, and the same networks alone."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.logger import Logger
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from flowsim_gym.bench.timing import Work
from flowsim_gym.env.engine import Engine
from flowsim_gym.env.multi_agent import EGO, parallel_env, parallel_vector_env
from flowsim_gym.inference.backends import Inference, is_replayable
from flowsim_gym.latent.conditions import Anchor
from flowsim_gym.latent.sources import Predicted
from flowsim_gym.planners.base import placed_on
from flowsim_gym.sb3 import make_ppo, make_vec_env

ENV_ID = "FlowSim-NavSim-v0"
ROLLOUT_STEPS = 4


class Stepping(NamedTuple):
    engine: Engine
    step: Work


def single(envs: int, **keywords: Any) -> Stepping:
    env: Any = gymnasium.make(ENV_ID, **keywords)
    observation, _ = env.reset(seed=0)

    def step() -> int:
        nonlocal observation
        observation, _, terminated, truncated, _ = env.step(env.unwrapped.plan(observation))
        if terminated or truncated:
            observation, _ = env.reset()
        return 1

    return Stepping(env.unwrapped.engine, step)


def vector(envs: int, **keywords: Any) -> Stepping:
    """Step the vector env. A call that an env spends on its reset does not count."""
    batch: Any = gymnasium.make_vec(ENV_ID, envs, **keywords)
    observation, resetting = batch.reset(seed=0)[0], 0

    def step() -> Any:
        nonlocal observation, resetting
        observation, _, terminated, truncated, _ = batch.step(batch.plan(observation))
        drove, resetting = envs - resetting, (terminated | truncated).sum()
        return drove

    return Stepping(batch.engine, step)


def sb3(envs: int, **keywords: Any) -> Stepping:
    venv: Any = make_vec_env(ENV_ID, envs, seed=0, **keywords)
    observation = venv.reset()

    def step() -> int:
        nonlocal observation
        observation = venv.step(venv.plan(observation))[0]
        return envs

    return Stepping(venv.engine, step)


def rollouts(envs: int, stock: bool, **keywords: Any) -> Stepping:
    """Run PPO's `learn` without its updates, which leaves `collect_rollouts`. The `stock` policy is not a planner."""
    venv: Any = make_vec_env(ENV_ID, envs, seed=0, **keywords)
    sizes: dict[str, Any] = {"n_steps": ROLLOUT_STEPS, "batch_size": ROLLOUT_STEPS * envs}
    model: Any
    if stock:
        model = PPO("MultiInputPolicy", venv, device=venv.engine.network_device, **sizes)
    else:
        model = make_ppo(venv, allow_test_split=True, **sizes)
    model.train = lambda: None
    model.set_logger(Logger(None, []))

    def step() -> int:
        model.learn(ROLLOUT_STEPS * envs, log_interval=None, reset_num_timesteps=False)
        return ROLLOUT_STEPS * envs

    return Stepping(venv.engine, step)


def game(envs: int, **keywords: Any) -> Stepping:
    """Step the PettingZoo env with one adversary, which holds its speed and heading."""
    env = parallel_env(**keywords)
    observations, _ = env.reset(seed=0)

    def step() -> int:
        nonlocal observations
        actions = dict.fromkeys(env.agents, np.zeros(2)) | {EGO: env.plan(observations[EGO])}
        observations = env.step(actions)[0]
        if not env.agents:
            observations, _ = env.reset()
        return 1

    return Stepping(env.engine, step)


def games(envs: int, **keywords: Any) -> Stepping:
    batch = parallel_vector_env(envs, tensors=True, **keywords)
    observations, holding = batch.reset(seed=0)[0], torch.zeros(envs, 2, device=batch.engine.device)

    def step() -> int:
        nonlocal observations
        actions = dict.fromkeys(batch.possible_agents, holding) | {EGO: batch.plan(observations[EGO])}
        observations = batch.step(actions)[0]
        return envs

    return Stepping(batch.engine, step)


ONE_ENV: dict[str, Callable[..., Stepping]] = {"single": single, "pettingzoo": game}
BATCHED: dict[str, Callable[..., Stepping]] = {
    "numpy": vector,
    "tensors": partial(vector, tensors=True),
    "sb3": sb3,
    "ppo": partial(rollouts, stock=False),
    "stock-ppo": partial(rollouts, stock=True),
    "pettingzoo-batch": games,
}


def bare_networks(engine: Engine) -> Work | None:
    """Return work that runs just the predictor and the planner on ready inputs, or None if there is no predictor."""
    if not isinstance(engine.source, Predicted):
        return None
    device, predictor, predict = engine.network_device, engine.source.predictor, engine.source.run
    planner, memory = placed_on(engine.planner, device), engine.planner.initial_state(engine.num_envs, device)
    generator = torch.Generator(device)

    def run(anchor: Tensor, keys: Tensor, status: Tensor, *conditions: Tensor) -> Tensor:
        return planner.plan(engine.space.unpack(predict(anchor, keys, *conditions)), status, memory, generator)[0]

    call: Callable[..., Tensor] = torch.no_grad()(run)
    if is_replayable(planner.plan) and is_replayable(predictor.predict):
        call = Inference(run, nn.ModuleList([planner, predictor]), device, engine.heads.precision)
    inputs = _inputs(engine, engine.source)
    return lambda: len(call(*inputs))


def predictor_gflop(engine: Engine) -> float | None:
    """Return the predictor's GFLOP for one step of one env, as torch counts them."""
    if not isinstance(engine.source, Predicted):
        return None
    anchor, keys, _, *conditions = (tensor[:1] for tensor in _inputs(engine, engine.source))
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        engine.source.run(anchor, keys, *conditions)
    return counter.get_total_flops() / 1e9


def _inputs(engine: Engine, source: Predicted) -> list[Tensor]:
    latent, sim = engine.latent, engine.simulator.state
    conditions = source.conditions(engine.simulator, Anchor(latent, sim.frame))
    inputs = latent, sim.frame.clone(), sim.status.clone(), *conditions
    return [tensor.to(engine.network_device) for tensor in inputs]
