"""The FlowSim paper's counterfactual: a lead car that stopped at a red light is edited to drive on.

Writes a video with the logged scene above the edited one, and prints where the planner's heads see the lead car.
"""

from pathlib import Path

import gymnasium as gym
import numpy as np

import flowsim_gym
from flowsim_gym.files import free_path
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.polyline import direction, relative_poses
from flowsim_gym.viz.video import write_video

STEPS = 11  # 5.5 s, as in the paper
CROWD = 12  # the small planner has 16 boxes, and confuses agents in a denser scene


def queues(store):
    """Scenes, frames and cars that wait, alone, between the ego and a light that stays red."""
    for index, scene in enumerate(store):
        poses = flowsim_gym.SceneEdit(store, index).poses
        for frame in range(len(scene.ego) - STEPS):
            end, ego = frame + STEPS, scene.ego[frame]
            cars = relative_poses(poses[:, frame], ego)
            ahead = np.flatnonzero((cars[:, 0] > 0) & (cars[:, 0] < 32) & (np.abs(cars[:, 1:]) < [2, 0.5]).all(1))
            if len(ahead) != 1 or cars[(lead := ahead[0]), 0] > 14 or scene.bodies[lead, c.KIND] != c.VEHICLE:
                continue
            if (np.abs(cars[:, :2]) < 32).all(1).sum() > CROWD:
                continue
            red = relative_poses(scene.lights[(scene.light_states[:, frame:end] == c.RED).all(1)], poses[lead, frame])
            waits = np.linalg.norm(poses[lead, end, :2] - poses[lead, frame, :2]) < 0.5
            if waits and (np.hypot(red[:, 0] - 4, red[:, 1]) < 2).any():
                yield index, frame, int(lead)
                break


def film(scenes, scene, frame, waiting_pose):
    """Pictures, and how far beyond `waiting_pose` the first car in that lane is, as decoded from each latent."""
    env = gym.make("FlowSim-NavSim-v0", scenes=scenes, render_mode="rgb_array", tensors=True)
    obs, info = env.reset(seed=0, options={"scene": scene, "frame": frame, "horizon_s": STEPS * c.FRAME_S})
    engine, pictures, seen_m = env.unwrapped.engine, [env.render()], []
    while not info["end"]:
        obs, *_, info = env.step(env.unwrapped.plan(obs))
        outputs, _ = engine.planner.decode(obs["latent"][None], obs["status"][None], {}, None)
        cars = outputs["boxes"][(outputs["box_logits"] > 0) & (outputs["boxes"][..., 3] > 3)].cpu().numpy()
        ego = engine.simulator.state.ego[0].cpu().numpy()
        x, y, _ = relative_poses(cars, relative_poses(waiting_pose, ego)).T
        seen_m.append(x[(x > -3) & (np.abs(y) < 2)].min(initial=np.inf))
        pictures.append(env.render())
    return pictures, seen_m


store = flowsim_gym.open_scenes("builtin:test")
scene, frame, lead = next(queues(store))

edit = flowsim_gym.SceneEdit(store, scene)
start, time_s = edit.poses[lead, frame], np.arange(STEPS + 1) * c.FRAME_S
driving_on = np.tile(start, (STEPS + 1, 1))
driving_on[:, :2] += 0.75 * time_s[:, None] ** 2 * direction(start[c.HEADING])
edit.set_trajectory(lead, driving_on, first_frame=frame)

(logged, logged_m), (edited, edited_m) = film(store, scene, frame, start), film(edit, 0, frame, start)
video = free_path(Path("counterfactual.mp4"))
write_video(video, [np.vstack(pair) for pair in zip(logged, edited, strict=False)], fps=2)
print(f"Scene {store.names[scene]}. Metres that the lead car has moved, as decoded every 0.5 s:")
print("logged:", np.round(logged_m, 1), "\nedited:", np.round(edited_m, 1), f"\nWrote {video}")
