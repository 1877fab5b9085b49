"""A new simulated sensor in one file: a radar that gives the distance to the nearest road user in each direction."""

import math

import gymnasium as gym
import torch

import flowsim_gym
from flowsim_gym.scenes.columns import HEADING
from flowsim_gym.sim.state import PRESENT

SECTORS, RANGE_M = 16, 60.0


class Radar(flowsim_gym.Sensor):
    def render(self, simulator, keys, rows=None):
        rows = slice(None) if rows is None else rows
        ego, agents = simulator.state.ego[rows].float(), simulator.state.agents[rows]
        offsets = agents[..., :2] - ego[:, None, :2]
        bearings = offsets[..., 1].atan2(offsets[..., 0]) - ego[:, None, HEADING]
        sectors = (bearings / (2 * math.pi) * SECTORS).round().long() % SECTORS  # sector 0 is straight ahead
        distances_m = offsets.norm(dim=2).where(agents[..., PRESENT] > 0, RANGE_M)
        return {"ranges_m": ego.new_full((len(ego), SECTORS), RANGE_M).scatter_reduce(1, sectors, distances_m, "amin")}


class Cautious(flowsim_gym.Planner):
    """It drives straight on, and the more slowly the nearer something is ahead."""

    reads_builtin_sensor, builtin_sensor = True, Radar()
    latent_spec, fingerprint = flowsim_gym.Tokens(count=SECTORS, width=1), "radar-1"

    def encode(self, sensors):
        return sensors["ranges_m"][..., None] / RANGE_M

    def decode(self, latent, status, state, generator):
        speed_mps = (RANGE_M * latent[:, 0] - 10).clamp(0, 30) / 3
        ahead_m = speed_mps * 0.5 * torch.arange(1, self.poses + 1, device=latent.device)
        return {"plan": torch.nn.functional.pad(ahead_m[..., None], (0, 2))}, state


if __name__ == "__main__":
    env = gym.make("FlowSim-NavSim-v0", scenes="builtin:test", planner=Cautious(), source="sensor")
    observation, info = env.reset(seed=0)
    while info["end"] is None:
        observation, *_, info = env.step(env.unwrapped.plan(observation))
    nearest_m = RANGE_M * observation["latent"].min()
    print(f"The episode ended at {info['end']}, with the nearest road user {nearest_m:.1f} m away.")
