"""Windows side by side on a device, padded to a common size."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.window import Window
from flowsim_gym.sim.kernels import scalar
from flowsim_gym.sim.rows import Row, Table, TableBatch

FIELD: Any = Window._make(range(len(Window._fields)))  # the number of each field, by its name


class SceneArrays(NamedTuple):
    """The arrays of a `SceneBatch`, as kernels are given them."""

    rows: Any  # (slots, fields of Window), the unpadded length of each array
    padded: Window


class WindowView(Protocol):
    """The static type of a `Window` inside a kernel, which says whose columns each array has."""

    ego: Table[c.Ego]
    bodies: Table[c.Body]
    tracks: TableBatch[c.Track]
    lights: Table[c.Light]
    route: Table[c.Route]
    marks: Table[c.Mark]
    edges: Table[c.Edge]
    polygons: Table[c.Polygon]
    links: Table[c.Link]
    centre_line: Table[c.Line]
    vehicle: Row[c.EgoVehicle]
    viewpoints: Table[c.Pose]
    look: Any
    light_states: Any
    commands: Any


class SceneBatch:
    """Holds windows on a device, in numbered slots. It grows to fit what is put in."""

    def __init__(self, device: torch.device, windows: Sequence[Window]) -> None:
        self.device = device
        empty = Window(*(torch.tensor(array[None][:0], device=device) for array in _for_kernels(windows[0])))
        self.slots = SceneArrays(torch.zeros((0, len(Window._fields)), dtype=torch.int64, device=device), empty)
        self.cameras = torch.zeros((0, 0, 2, 3, 4), device=device)  # each slot's calibration, if a pool puts it here
        self.put(range(len(windows)), windows)

    @property
    def max_agents(self) -> int:
        return self.slots.padded.bodies.shape[1]

    def frames(self, slot: Tensor) -> Tensor:
        """Return how many frames the windows in these slots have."""
        return self.slots.rows[slot, FIELD.ego]

    def put(self, slots: Sequence[int], windows: Sequence[Window]) -> None:
        rows = [np.array([len(array) for array in window], np.int64) for window in windows]
        fields = zip(self.slots.padded, zip(*map(_for_kernels, windows), strict=True), strict=True)
        self.slots = SceneArrays(
            put_padded(self.slots.rows, slots, rows),
            Window(*(put_padded(tensor, slots, arrays) for tensor, arrays in fields)),
        )
        self.cameras = grown(self.cameras, (len(self.slots.rows), 0, 0, 0, 0))

    def get(self, slot: int) -> Window:
        """Return a slot's window, on the host."""
        fields = zip(self.slots.padded, self.slots.rows[slot].tolist(), strict=True)
        return Window(*(tensor[slot, :rows].cpu().numpy() for tensor, rows in fields))


def _for_kernels(window: Window) -> Window:
    """Widen the vehicle's measurements to float64. Rounding them to 0.1 mm gives NAVSIM's own numbers back exactly."""
    return window._replace(vehicle=window.vehicle.astype(np.float64).round(4))


def grown(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Return `tensor`, or a zero-padded copy if it is smaller than `shape` along any axis."""
    if all(have >= need for have, need in zip(tensor.shape, shape, strict=True)):
        return tensor
    with torch.inference_mode(False):  # or else the result could be changed only under inference mode
        larger = tensor.new_zeros([max(pair) for pair in zip(tensor.shape, shape, strict=True)])
        larger[tuple(map(slice, tensor.shape))] = tensor
    return larger


def put_padded(tensor: Tensor, rows: Sequence[int], arrays: Sequence[np.ndarray]) -> Tensor:
    """Write arrays of differing shapes into rows of `tensor`, or of a larger copy, and return it."""
    largest = (max(*sizes, 1) for sizes in zip(*(array.shape for array in arrays), strict=True))
    tensor = grown(tensor, [max(rows) + 1, *largest])
    # On the host, straight into place. To a GPU, all in one copy.
    block = tensor.numpy() if tensor.is_cpu else np.empty((len(arrays), *tensor.shape[1:]), arrays[0].dtype)
    for row, array in zip(rows if tensor.is_cpu else range(len(rows)), arrays, strict=True):
        block[row] = 0
        block[row][tuple(map(slice, array.shape))] = array
    if not tensor.is_cpu:
        tensor[list(rows)] = torch.from_numpy(block).to(tensor.device)
    return tensor


@scalar
def window_in(slots: SceneArrays, slot: int) -> WindowView:
    """Return a slot's window, without its padding."""
    rows, padded = slots.rows[slot], slots.padded
    return Window(  # type: ignore[return-value]
        padded.look[slot],
        padded.ego[slot][: rows[FIELD.ego]],
        padded.bodies[slot][: rows[FIELD.bodies]],
        padded.tracks[slot],
        padded.lights[slot][: rows[FIELD.lights]],
        padded.light_states[slot],
        padded.route[slot][: rows[FIELD.route]],
        padded.marks[slot][: rows[FIELD.marks]],
        padded.edges[slot],
        padded.polygons[slot][: rows[FIELD.polygons]],
        padded.links[slot][: rows[FIELD.links]],
        padded.centre_line[slot][: rows[FIELD.centre_line]],
        padded.touched[slot],
        padded.commands[slot],
        padded.vehicle[slot],
        padded.viewpoints[slot],
    )
