"""The FlowSim paper's counterfactual: a lead car that stopped at a red light is edited to drive on.

Writes a video with the logged scene above the edited one, and prints where the planner's heads see the lead car.
"""

from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

import flowsim_gym
from flowsim_gym.files import free_path
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.polyline import direction, relative_poses
from flowsim_gym.viz.video import write_video

STEPS = 11  # 5.5 s, as in the paper


def find_queue(store):
    """A scene, a frame and the car that waits there, between the ego and a light that stays red."""
    for index, scene in enumerate(store):
        poses = flowsim_gym.SceneEdit(store, index).poses
        for frame in range(len(scene.ego) - STEPS):
            end, ego = frame + STEPS, scene.ego[frame + STEPS]
            lights = relative_poses(scene.lights[(scene.light_states[:, frame:end] == c.RED).all(1)], ego)
            cars = relative_poses(poses[:, frame], ego)
            waiting = np.linalg.norm(poses[:, end, :2] - poses[:, frame, :2], axis=1) < 0.5
            leads = np.flatnonzero(waiting & (cars[:, 0] > 6) & (cars[:, 0] < 12) & (np.abs(cars[:, 1]) < 1))
            if len(leads) and ((lights[:, 0] > 9) & (lights[:, 0] < 17) & (np.abs(lights[:, 1]) < 1)).any():
                return index, frame, int(leads[0])
    raise LookupError("No scene has a car waiting at a red light ahead of the ego.")


def film(scenes, scene, frame):
    """Pictures, and the distance to the nearest box ahead that is decoded from each predicted latent."""
    env = gym.make("FlowSim-NavSim-v0", scenes=scenes, render_mode="rgb_array", tensors=True)
    env.reset(seed=0, options={"scene": scene, "frame": frame, "horizon_s": STEPS * c.FRAME_S})
    pictures, seen_m = [env.render()], []
    for _ in range(STEPS):
        obs, *_ = env.step(env.unwrapped.log_plan())
        outputs, _ = env.unwrapped.engine.planner.decode(obs["latent"][None], obs["status"][None], {}, None)
        x, y = outputs["boxes"][outputs["box_logits"] > 0][:, :2].T
        seen_m.append(float(torch.where((x > 4) & (y.abs() < 2), x, torch.inf).min()) if len(x) else np.inf)
        pictures.append(env.render())
    return pictures, seen_m


store = flowsim_gym.open_scenes("builtin:test")
scene, frame, lead = find_queue(store)

edit = flowsim_gym.SceneEdit(store, scene)
start, time_s = edit.poses[lead, frame], np.arange(STEPS + 1) * c.FRAME_S
driving_on = np.tile(start, (STEPS + 1, 1))
driving_on[:, :2] += 0.75 * time_s[:, None] ** 2 * direction(start[c.HEADING])
edit.set_trajectory(lead, driving_on, first_frame=frame)

(logged, logged_m), (edited, edited_m) = film(store, scene, frame), film(edit, 0, frame)
video = free_path(Path("counterfactual.mp4"))
write_video(video, [np.vstack(pair) for pair in zip(logged, edited, strict=True)], fps=2)
print(f"Scene {store.names[scene]}. Metres to the lead car, as decoded every 0.5 s:")
print("logged:", np.round(logged_m, 1), "\nedited:", np.round(edited_m, 1), f"\nWrote {video}")
