"""The worker's side: answers the host's calls with a planner. It remembers nothing of any episode."""

from __future__ import annotations

import platform
import time
import traceback
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.errors import FlowSimError, InputError
from flowsim_gym.planners.base import Frame, Planner, Tensors, latent_space
from flowsim_gym.planners.factory import run_factory
from flowsim_gym.planners.worker.channel import Channel

TRAITS = (
    "latent_reach_m",
    "latent_ahead_m",
    "sensor_range_m",
    "poses",
    "reads_builtin_sensor",
    "reads_previous_latent",
    "name",
)


def serve(channel: Channel) -> None:
    service = Service()
    channel.send({"result": f"Python {platform.python_version()}, torch {torch.__version__}", "seconds": 0})
    while True:
        try:
            call = channel.receive()
            with torch.no_grad():
                service.use(call["device"])
                start = time.perf_counter()
                result = getattr(service, call["method"])(*call["arguments"])
                if service.device.type == "cuda":
                    torch.cuda.synchronize(service.device)
            channel.send({"result": result, "seconds": time.perf_counter() - start}, call["reply_on"])
            del call, result
        except Exception as error:  # once the host has ended, this fails too
            advice = isinstance(error, FlowSimError)
            channel.send({"error": str(error) if advice else traceback.format_exc(), "advice": advice})


class Service:
    planner: Planner

    def __init__(self) -> None:
        self.device = torch.device("cpu")

    def use(self, device: str | None) -> None:
        if device is not None and torch.device(device) != self.device:
            self.planner.to(device)
            self.device = torch.device(device)
            if self.device.type == "cuda" and self.device.index is not None:  # custom kernels run on the current one
                torch.cuda.set_device(self.device)

    def load(self, factory: str, arguments: dict[str, Any]) -> dict[str, Any]:
        planner = self.planner = run_factory(factory, **arguments).eval().requires_grad_(False).cpu()
        if planner.sensors is None and type(planner).encode_log is not Planner.encode_log:
            raise InputError("A worker has no scenes, so it cannot run `encode_log`. Use `sensors` and `read_sensors`.")
        return {
            "latent": latent_space(planner).to_json(),
            "traits": {name: getattr(planner, name) for name in TRAITS},
            "sensors": planner.sensors and {name: list(frames) for name, frames in planner.sensors.items()},
            "fingerprint": planner.fingerprint,
            "state": planner.initial_state(1, self.device),
            "cuda": torch.cuda.is_available(),
        }

    def read_sensors(self, name: str, ego: Tensor, origin: list[float], record: Tensor, folder: str, frame: int) -> Any:
        from flowsim_gym.scenes.sensors import SensorLog

        recording = SimpleNamespace(sensors=record.numpy())
        scene: Any = SimpleNamespace(name=name, ego=ego.numpy(), origin=np.array(origin), recording=recording)
        return self.planner.read_sensors(SensorLog(scene, Path(folder)), frame)

    def encode(self, sensors: Tensors) -> Any:
        return self.planner.encode(sensors)

    def decode(self, latent: Any, status: Tensor, state: Tensors, seed: int | None) -> tuple[Tensors, Tensors]:
        return self.planner.decode(latent, status, state, self._generator(seed))

    def plan(self, latent: Any, status: Tensor, state: Tensors, seed: int | None) -> tuple[Tensor, Tensors]:
        return self.planner.plan(latent, status, state, self._generator(seed))

    def uncut(self, frames: list[list[Any]]) -> list[Tensors] | None:
        return self.planner.uncut([Frame._make([*given, self._generator(seed)]) for *given, seed in frames])

    def _generator(self, seed: int | None) -> torch.Generator | None:
        return None if seed is None else torch.Generator(self.device).manual_seed(seed)
