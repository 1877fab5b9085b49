"""Your own model of the other road users: pedestrians who now and then stop to think, and who give way to the ego."""

import gymnasium as gym
import torch

import flowsim_gym

PEDESTRIAN, STEP_S = 2, 0.5


class Dawdlers(flowsim_gym.TrafficModel):
    """A trained network would take the place of `predict`'s body. Everything is batched over envs and agents."""

    name, history_steps = "dawdlers", 3

    def controls(self, view):
        return view.kind == PEDESTRIAN  # the others keep the default reactive behaviour

    def initial_state(self, envs, agents, device):
        return {"walk": torch.zeros(envs, agents, 2, device=device)}  # the velocity that each resumes after a pause

    def predict(self, view, state):
        position, heading = view.history[:, :, -1, :2], view.history[:, :, -1, 2:3]
        lately = view.history[..., 3:].sum(2) / view.valid.sum(2, keepdim=True).clamp(min=1)
        walk = torch.where(state["walk"].any(2, keepdim=True), state["walk"], lately)
        near_the_ego = (position - view.ego[:, None, -1, :2]).norm(dim=2) < 8
        pauses = near_the_ego | (view.uniform(position.shape[1]) < 0.2)
        velocity = walk * ~pauses[..., None]
        return torch.cat([position + STEP_S * velocity, heading, velocity], 2), {"walk": walk}


if __name__ == "__main__":
    envs = gym.make_vec("FlowSim-NavSim-v0", 2, scenes="builtin:test", traffic=Dawdlers(), tensors=True)
    envs.reset(seed=0)
    observation, _ = envs.fork([0, 0])  # the model's history and state are forked with everything else
    for _ in range(6):
        observation, *_ = envs.step(envs.plan(observation))
    apart = (observation["latent"][0] - observation["latent"][1]).abs().max().item()
    print(f"After 3 s, the latents of the two forks differ by {apart:.3f}.")
