"""An OpenScene log pickle as arrays. It is read without running any code that it names."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from flowsim_gym.errors import InputError, MissingError
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.cameras import Camera, read_camera
from flowsim_gym.scenes.logged import Boxes
from flowsim_gym.scenes.polyline import wrap
from flowsim_gym.scenes.scene import TOKEN_BYTES
from flowsim_gym.unpickling import ArraysOnly, ForeignCodeError

LIDAR = "lidar"
IMAGE_SIZE = 1920, 1080  # of all of nuPlan's cameras; the logs do not say it
# nuPlan's poses are of the rear axle itself, and ours of the ground under it. nuPlan does not publish the distance.
# This follows from py123d's estimate from the lidar: the centre of the 1.777 m high car is 0.45 m above the axle.
AXLE_HEIGHT_M = 0.44
KINDS = {"vehicle": c.VEHICLE, "ego": c.VEHICLE, "bicycle": c.CYCLIST, "pedestrian": c.PEDESTRIAN} | dict.fromkeys(
    ["traffic_cone", "barrier", "czone_sign", "generic_object"], c.STATIC
)


class Log(NamedTuple):
    location: str
    tokens: np.ndarray  # (frames,), bytes
    time_us: np.ndarray  # (frames,)
    poses: np.ndarray  # (frames, 3), of the rear axle in the map's frame
    heights: np.ndarray  # (frames, 3): the z of the ground under it, the pitch and the roll
    motion: np.ndarray  # (frames, 4): vx, vy, ax, ay
    commands: np.ndarray  # (frames,)
    routes: list[tuple[str, ...]]
    reds: list[list[str]]  # at each frame, the lane connectors whose light is red
    boxes: Boxes
    files: dict[str, list[str]]  # each sensor's at each frame
    rig: dict[str, dict[str, Any]]


def read_log(path: Path) -> Log | None:
    """Read a log, and return None if it has no frames."""
    if not path.is_file():
        raise MissingError(f"{path} is missing. Download it.")
    with path.open("rb") as file:
        try:
            frames = ArraysOnly(file).load()
            return None if frames == [] else _arrays(frames)
        except ForeignCodeError as error:
            raise InputError(
                f"{path} names the code {error}, which was not run: a log holds only lists, dicts and NumPy arrays. "
                "Download it from OpenScene."
            ) from None
        except Exception as error:  # a damaged pickle can raise anything
            raise InputError(
                f"{path} is cut short, damaged or not an annotated OpenScene log ({error!r:.200}). Download it again."
            ) from error


def _arrays(frames: list[dict[str, Any]]) -> Log:
    if not isinstance(frames, list):
        raise ValueError("it is not a list of frames")

    def column(key: str, *shape: int) -> np.ndarray:
        return _finite([frame[key] for frame in frames], key).reshape(len(frames), *shape)

    rotation = column("ego2global_rotation", 4)
    if not (np.abs(np.linalg.norm(rotation, axis=1) - 1) < 0.1).all():
        raise ValueError("an ego2global_rotation is not a unit quaternion")
    w, x, y, z = (rotation / np.linalg.norm(rotation, axis=1, keepdims=True)).T
    heading = np.arctan2(2 * (w * z - x * y), 1 - 2 * (y * y + z * z))  # as pyquaternion, with its unusual sign
    axle, turns = column("ego2global_translation", 3), Rotation.from_quat(rotation, scalar_first=True)
    poses = np.column_stack([axle[:, :2], heading])
    to_z = np.column_stack([turns.as_matrix()[:, 2], axle[:, 2]])  # the row of ego2global that gives a point's z
    tilts = turns.as_euler("ZYX")[:, 1:]
    tokens = np.array([frame["token"].encode() for frame in frames])
    if tokens.itemsize > TOKEN_BYTES or len({token for token in tokens if token[:1] > b" "}) < len(tokens):
        raise ValueError(f"its tokens must differ, and have 1 to {TOKEN_BYTES} characters")
    if len({frame["map_location"] for frame in frames}) > 1:
        raise ValueError("its frames differ in their map_location")
    if (np.sort(commands := column("driving_command", 4)) != [0, 0, 0, 1]).any():
        raise ValueError("a driving_command is not one-hot")
    if any(is_red not in (False, True) for frame in frames for _, is_red in frame["traffic_lights"]):
        raise ValueError("a traffic light's state is not true or false")
    cameras = frames[0]["cams"]
    files = {camera: [str(frame["cams"][camera]["data_path"]) for frame in frames] for camera in cameras}
    return Log(
        location=frames[0]["map_location"].replace("las_vegas", "us-nv-las-vegas-strip"),
        tokens=tokens,
        time_us=column("timestamp").astype(np.int64),
        poses=poses,
        heights=np.column_stack([to_z @ [0, 0, -AXLE_HEIGHT_M, 1], tilts]),
        motion=column("ego_dynamic_state", 4),
        commands=commands.argmax(1).astype(np.int32),
        routes=[tuple(map(str, frame["roadblock_ids"])) for frame in frames],
        reds=[[str(lane) for lane, is_red in frame["traffic_lights"] if is_red] for frame in frames],
        boxes=_boxes([frame["anns"] for frame in frames], poses, to_z),
        files=files | {LIDAR: [str(frame["lidar_path"]) for frame in frames]},
        rig={name: _rig_entry(name, camera) for name, camera in cameras.items()},
    )


def _rig_entry(name: str, camera: dict[str, Any]) -> dict[str, Any]:
    """Return the log's own calibration, and beside it the four keys of a `Camera` if it describes one.

    Despite its name, sensor2lidar leads to the ego's frame, in which the merged cloud and the boxes are given too.
    OpenScene copies it from nuPlan's camera table, so the log's lidar2ego must not be applied after it.
    """
    entry, mount = {key: value for key, value in camera.items() if key != "data_path"}, np.eye(4)
    # NAVSIM reads a calibration only for the cameras that an agent asks for, so a log may hold dummies for the others.
    with suppress(KeyError, ValueError, TypeError):
        mount[:3, :3] = camera["sensor2lidar_rotation"]
        mount[:3, 3] = np.add(camera["sensor2lidar_translation"], [0, 0, AXLE_HEIGHT_M])
        entry |= read_camera(Camera(*IMAGE_SIZE, camera["cam_intrinsic"], mount), name)._asdict()
    return entry


def _boxes(annotations: list[dict[str, Any]], poses: np.ndarray, to_z: np.ndarray) -> Boxes:
    """Return a log's boxes. As in NAVSIM, x and y ignore the ego's tilt, and static objects have no velocity."""
    counts = [len(each["track_tokens"]) for each in annotations]

    def stacked(key: str, width: int) -> np.ndarray:
        return np.vstack([np.reshape(each[key], (n, width)) for each, n in zip(annotations, counts, strict=True)])

    numbers: dict[str, int] = {}
    track = [numbers.setdefault(token, len(numbers)) for each in annotations for token in each["track_tokens"]]
    kind = np.array([KINDS[name] for name in stacked("gt_names", 1)[:, 0].tolist()], int)
    box, frame = _finite(stacked("gt_boxes", 7), "gt_boxes"), np.arange(len(poses)).repeat(counts)
    velocity = np.nan_to_num(stacked("gt_velocity_3d", 3).astype(float), posinf=0, neginf=0)
    turn = np.exp(1j * poses[frame, c.HEADING])
    place = (box[:, 0] + 1j * box[:, 1]) * turn
    pace = (velocity[:, 0] + 1j * velocity[:, 1]) * turn * (kind != c.STATIC)
    state = np.column_stack([place.real, place.imag, box[:, 6], pace.real, pace.imag])
    state[:, :3] += poses[frame]
    state[:, c.HEADING] = wrap(state[:, c.HEADING])
    z = (to_z[frame, :3] * box[:, :3]).sum(1) + to_z[frame, 3]
    return Boxes(frame, np.array(track, int), kind, box[:, 3:5], state, np.column_stack([z, box[:, 5]]))


def _finite(values: Any, key: str) -> np.ndarray:
    if not (np.abs(array := np.asarray(values, float)) < 2**53).all():
        raise ValueError(f"{key} holds NaN, infinity or a huge number")
    return array
