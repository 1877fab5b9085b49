"""Tests, on two consecutive frames, that a planner keeps the promises that the env relies on."""

import math
import os
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.errors import InputError, MissingError
from flowsim_gym.planners.base import (
    ODOMETRY,
    Frame,
    Planner,
    Tensors,
    encode_packed,
    latent_space,
    placed_on,
    sensor_range_m,
)
from flowsim_gym.planners.calibration import calibration
from flowsim_gym.planners.encoder_check import check_latents
from flowsim_gym.planners.loading import load_planner
from flowsim_gym.planners.odometry import with_motion
from flowsim_gym.planners.sensor_inputs import FrameEncoder, missing_file, sensor_folder
from flowsim_gym.planners.worker.planner import WorkerPlanner
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.window import cut_window
from flowsim_gym.sim.kernels import choose_device
from flowsim_gym.sim.scene_batch import SceneBatch
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.storage.edited import EditedStore
from flowsim_gym.storage.latents import Latents
from flowsim_gym.storage.mixed import refuse_mixture
from flowsim_gym.storage.store import Store
from flowsim_gym.world.opening import Scenes, open_scenes

TOLERANCES = {"cpu": 1e-4, "cuda": 3e-3}  # a GPU's convolutions keep only 10 bits, and differ with the batch
A, B = 0, 1  # the two consecutive frames
CURES = {
    "own forward pass": "`encode` and `decode` together are not the model. Compare them with its forward pass.",
    "state left alone": "`decode` changes its inputs in place. Clone them first.",
    "repeatable": "`decode` keeps something between calls, or draws noise. Use `state` and `generator` for those.",
    "plan alone": "`plan` and `decode` disagree. Make them give the same plan and state.",
    "encoder repeatable": "`encode` keeps something between calls. See `reads_previous_latent`.",
    "encoder batch": "One frame's latent depends on another's. Look for statistics across the batch.",
    "nothing stale": "`decode` uses something that `encode` left behind. Compute it from the latent instead.",
    "batch": "One row's outputs depend on another's. Look for statistics, or a reshape, across the batch.",
    "latent matters": "The plan ignores the latent. Check that `decode` passes it to the heads.",
}


class CheckError(InputError):
    """Says that a planner failed a check. Its `report` lists every check, passed or not."""

    report: dict[str, Any]


@torch.no_grad()
def check_planner(
    planner: str | os.PathLike[str] | Planner,
    scenes: Scenes = "builtin:test",
    sensors: str | os.PathLike[str] | None = None,
    tolerance: float | None = None,
    device: str | torch.device | None = None,
) -> dict[str, Any]:
    """Test that a planner keeps the promises that the env relies on. Return a report, or raise `CheckError`.

    It runs on two consecutive frames of `scenes`, and needs no stored latents. `sensors` is the folder of the sensor
    files, if they have moved. `tolerance`, like each reported difference, is a share of a tensor's largest value.
    """
    where, store = choose_device(device), open_scenes(scenes)
    refuse_mixture(store, "A planner is checked on the sensors and latents of one store.")
    tolerance = TOLERANCES[where.type] if tolerance is None else tolerance
    if not 0 <= tolerance < 1:
        raise InputError(f"tolerance must be at least 0 and below 1, not {tolerance!r}.")
    trial = _Trial(placed_on(load_planner(planner), where), store, sensors, where)
    latents = Latents(store.parent if isinstance(store, EditedStore) else store, trial.planner.fingerprint)
    rows: list[dict[str, Any]] = []
    faults = []
    for name, differences in trial.run():
        if differences is None:
            rows.append({"check": name, "result": "does not apply", "difference": None})
            continue
        worst = max(differences, key=differences.__getitem__)
        passed = differences[worst] > 0 if name == "latent matters" else differences[worst] <= tolerance
        rows.append({"check": name, "result": "passed" if passed else "failed", "difference": differences[worst]})
        if not passed:
            faults.append(f"- {name}: {worst} differs by {differences[worst]:.2g} of its largest value. {CURES[name]}")
    report = {"planner": trial.planner.name, "scenes": store.label, "scene": trial.scene.name, "frame": trial.first}
    report |= {"latent": str(trial.space), "sensor_range_m": sensor_range_m(trial.planner)}
    report |= {"device": str(where), "tolerance": tolerance, **trial.costs, "checks": rows}
    if faults:
        error = CheckError("\n".join([f"Planner {trial.planner.name} fails on {trial.scene.name}:", *faults]))
        error.report = report
        raise error
    check_latents(latents, trial.planner, where, sensors)
    return report


class _Trial:
    """Finds two consecutive frames, A and B, that the planner can encode, and runs the checks on them."""

    def __init__(
        self, planner: Planner, store: Store, sensors: str | os.PathLike[str] | None, device: torch.device
    ) -> None:
        self.planner, self.device, self.costs = planner, device, dict[str, Any]()
        self.space, folder = latent_space(planner), sensor_folder(store, planner, sensors)
        for self.scene in store:
            self._encoder = FrameEncoder(planner, self.scene, folder, device)
            usable = self._encoder.usable()
            if len(firsts := np.flatnonzero(usable[:-1] & usable[1:])):
                break
        else:
            lacking = self._encoder.log and missing_file(self._encoder.log, planner, int(usable.argmin()))
            raise MissingError(
                f"No two consecutive frames of {store.label} have all that {planner.name} reads"
                + (f"; for one, {lacking} is missing. Give the files' folder with --sensors." if lacking else ".")
            )
        calibration(self.scene, self.space.cameras)
        self.first = int(firsts[self.scene.ego[firsts, c.SPEED].argmax()])  # the fastest, so that the two differ
        simulator = Simulator(SceneBatch(device, [cut_window(self.scene, self.first, self.first + 2, edits=False)]), 2)
        simulator.start(simulator.state.slot, torch.arange(2, device=device))
        self._status, self._egos = simulator.state.status.split(1), simulator.state.ego.split(1)
        self._sensors: dict[int, Tensors] = {}

    def run(self) -> Iterator[tuple[str, dict[str, float] | None]]:
        """Yield each check's name and the differences that it found, by tensor, or None if it does not apply."""
        planner, fresh = self.planner, self.planner.initial_state(1, self.device)
        latent_a = self._encode(A)
        outputs_a, after_a = self._decode(A, latent_a, fresh)
        self._check_shapes(outputs_a, after_a, fresh)
        state, latent_b = self._moved(after_a), self._encode(B, latent_a)
        latent, status, own_state, generator = self._arguments(B, latent_b, state)
        outputs_b, after_b = planner.decode(latent, status, own_state, generator)
        result_b, draws = _joined(outputs_b, after_b), not generator.get_state().equal(self._generator(B).get_state())
        given = _joined({"latent": self.space.pack(latent, "`decode`"), "status": status}, own_state)
        yield "state left alone", _apart(given, _joined({"latent": latent_b, "status": self._status[B]}, state))
        yield "repeatable", _apart(_joined(*self._decode(B, latent_b, state)), result_b)
        plan, after = self._timed_plan(latent_b, state)
        yield "plan alone", _apart(_joined({"plan": plan}, after), _joined({"plan": outputs_b["plan"]}, after_b))
        other = planner.plan(*self._arguments(B, latent_a, state))[0]
        yield "latent matters", None if latent_a.equal(latent_b) else _apart({"plan": other}, {"plan": plan})

        together = None
        if self._sensors and not planner.reads_previous_latent:
            together = encode_packed(planner, _stacked(self._sensors[A], self._sensors[B])).float().clone()
        pair, parts = torch.cat([latent_a, latent_b]), self.space.to_observation
        yield "encoder batch", None if together is None else _apart(parts(together), parts(pair))
        yield "encoder repeatable", _apart(parts(self._encode(A)), parts(latent_a))
        yield "nothing stale", _apart(_joined(*self._decode(B, latent_b, state)), result_b)

        both = self.space.unpack(pair), torch.cat(self._status), _stacked(fresh, state), self._generator(A)
        # Noise differs with a row's place, and a worker does not tell whether it drew any.
        draws = draws and not plan.equal(planner.plan(*self._arguments(B, latent_b, state)[:3], self._generator(A))[0])
        singly = _stacked(_joined(outputs_a, after_a), result_b)
        yield "batch", None if draws else _apart(_joined(*planner.decode(*both)), singly)

        still = {ODOMETRY: torch.zeros(1, 4, device=self.device)}
        moves = still[ODOMETRY], self._moved(still)[ODOMETRY]
        own = self._sensors and planner.uncut(
            [Frame(self._sensors[at], self._status[at], moves[at], self._generator(at)) for at in (A, B)]
        )
        if own and (len(own) != 2 or any("plan" not in each or each.keys() - outputs_a.keys() for each in own)):
            raise InputError("`uncut` must give a dict for each frame, with a plan and no output that `decode` lacks.")
        yield "own forward pass", _apart(_stacked(outputs_a, outputs_b), _stacked(*own)) if own else None

    def _encode(self, at: int, previous: Tensor | None = None) -> Tensor:
        planner, frames = self.planner, range(self.first + at, self.first + at + 1)
        if inputs := self._encoder.inputs(frames, previous):
            self._sensors[at] = inputs
        latent = self._encoder.encode(frames, inputs)
        if not (latent.abs() <= torch.finfo(torch.float16).max).all():
            raise InputError(f"{planner.name} made NaN, or latents too large for a store's float16. Scale them down.")
        return latent.clone(memory_format=torch.contiguous_format)  # as the env gives it

    def _decode(self, at: int, latent: Tensor, state: Tensors) -> tuple[Tensors, Tensors]:
        result = self.planner.decode(*self._arguments(at, latent, state))
        if not isinstance(result, tuple | list) or [isinstance(part, dict) for part in result] != [True, True]:
            raise InputError(f"{self.planner.name}'s `decode` must return two dicts: its outputs, and the next state.")
        return _cloned(result[0]), _cloned(result[1])

    def _timed_plan(self, latent: Tensor, state: Tensors) -> tuple[Tensor, Tensors]:
        given = self._arguments(B, latent, state)
        process = self.planner.process if isinstance(self.planner, WorkerPlanner) else None
        start, computed_s = time.perf_counter(), process.computed_s if process else 0.0
        plan, state = self.planner.plan(*given)
        plan.cpu()  # waits for a GPU
        self.costs["plan_s"] = time.perf_counter() - start
        if process:
            added = self.costs["plan_s"] / (process.computed_s - computed_s) - 1
            self.costs |= {"worker": process.versions, "worker_added_share": added}
        return plan, state

    def _arguments(self, at: int, latent: Tensor, state: Tensors) -> tuple[Any, Tensor, Tensors, torch.Generator]:
        """Return copies of what `decode` and `plan` are given at frame A or B."""
        return self.space.unpack(latent.clone()), self._status[at].clone(), _cloned(state), self._generator(at)

    def _generator(self, at: int) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(at)

    def _moved(self, state: Tensors) -> Tensors:
        """Add the ego's motion from A to B to a state's odometry."""
        late_s = self.scene.ego[self.first : self.first + 2, c.LATE_S].tolist()
        return with_motion(state, self._egos[A], self._egos[B], c.FRAME_S + late_s[B] - late_s[A])

    def _check_shapes(self, outputs: Tensors, state: Tensors, fresh: Tensors) -> None:
        name, wanted = self.planner.name, (1, self.planner.poses, 3)
        if "plan" not in outputs or outputs["plan"].shape != wanted:
            found = tuple(outputs["plan"].shape) if "plan" in outputs else "none"
            raise InputError(f'{name} must decode a "plan" of shape {wanted}, not {found}. Check its `poses`.')
        if "boxes" in outputs and "box_logits" not in outputs:
            raise InputError(f'{name} decodes "boxes" but no "box_logits". Add them: above 0 for a box that is there.')
        boxes = outputs["boxes"].shape[1:2] if "boxes" in outputs else ()
        heads: dict[str, Any] = {"boxes": (1, *boxes, 5), "box_logits": (1, *boxes), "motion": (1, *boxes, None, 2)}
        heads |= {"segmentation": (1, None, None, None), "lanes": (1, None, None), "drivable": (1, None, None)}
        for key in heads.keys() & outputs.keys():
            shape, form = tuple(outputs[key].shape), heads[key]
            if len(shape) != len(form) or any(n not in (None, own) for n, own in zip(form, shape, strict=True)):
                raise InputError(f"{name} decodes {key!r} of shape {shape}. Make it {form}, where None is any.")
        layouts = [{key: (tuple(part.shape), part.dtype) for key, part in each.items()} for each in (state, fresh)]
        if layouts[0] != layouts[1] or any(part.shape[:1] != (1,) for part in fresh.values()):
            raise InputError(
                f"{name}'s state is {layouts[0]} after `decode` and {layouts[1]} at the start. "
                "Keep its names, shapes and types the same, with the batch first, and pad what varies."
            )
        if ODOMETRY in fresh and (fresh[ODOMETRY].shape != (1, 4) or not fresh[ODOMETRY].is_floating_point()):
            raise InputError(f"{name}'s {ODOMETRY} must be floats of shape (batch, 4): x, y, heading and seconds.")
        for key, values in outputs.items():
            if not values.isfinite().all():
                raise InputError(f"{name} decodes NaN or infinity in {key!r}. Check its weights.")


def _cloned(tensors: Tensors) -> Tensors:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _joined(outputs: Tensors, state: Tensors) -> Tensors:
    """Copy outputs and a state into one dict, under the names that an error gives them."""
    return _cloned(outputs | {f"state[{name!r}]": part for name, part in state.items()})


def _stacked(first: Tensors, second: Tensors) -> Tensors:
    return {name: torch.cat([first[name], second[name]]) for name in first}


def _apart(found: Tensors, expected: Tensors) -> dict[str, float]:
    """Return each tensor's largest error as a share of its largest value. NaN or a wrong shape gives infinity."""

    def share(ours: Tensor | None, theirs: Tensor) -> float:
        if ours is None or ours.shape != theirs.shape:
            return math.inf
        if ours.equal(theirs):
            return 0.0
        return float(((ours.double() - theirs.double()).abs().max() / theirs.double().abs().max()).nan_to_num(math.inf))

    return {name: share(found.get(name), tensor) for name, tensor in expected.items()}
