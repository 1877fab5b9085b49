"""Writes roads and drives in NAVSIM's formats: a GeoPackage in geographic coordinates, pickles, JPEGs and clouds."""

import hashlib
import json
import pickle
from collections import defaultdict
from itertools import count, groupby, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow.parquet
import pyogrio.raw
import shapely
import shapely.ops
from PIL import Image, ImageDraw
from pyproj import Transformer
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

LOCATIONS = ["us-pa-pittsburgh-hazelwood", "sg-one-north", "us-ma-boston", "us-nv-las-vegas-strip"]
CRS, CORNER = "epsg:32617", np.array([587_000.0, 4_474_000.0])
CAMERAS = [f"CAM_{name}" for name in ("F0", "L0", "L1", "L2", "R0", "R1", "R2", "B0")]
RIG = {
    name: {
        "distortion": np.zeros(5),
        "sensor2lidar_rotation": Rotation.from_euler("ZYX", [yaw - 90, 0.4, -91], degrees=True).as_matrix(),
        "sensor2lidar_translation": np.array([1.6, yaw / 300, 1.5]),
        "cam_intrinsic": np.array([[1545.0, 0, 960], [0, 1545, 560], [0, 0, 1]]),
    }
    for name, yaw in zip(CAMERAS, (0, 55, 110, 140, -55, -110, -140, 180), strict=True)
}
TRIM_M = 0.5  # from each end of a lane, to make room for a connector where the source has none
ROUTE_FRAMES = 5
NAMES = {"vehicle": "vehicle", "bus": "vehicle", "pedestrian": "pedestrian", "cyclist": "bicycle"}
NAMES |= {"motorcyclist": "bicycle", "construction": "traffic_cone"}
SIZES = {"vehicle": (4.5, 2.0), "pedestrian": (0.7, 0.7), "bicycle": (2.0, 0.7)}


class Segment(NamedTuple):
    centre: np.ndarray
    outline: shapely.Geometry
    successors: list
    neighbours: list
    in_junction: bool


class Drive(NamedTuple):
    name: str
    ego: np.ndarray  # (frames, 7): x, y, heading, vx, vy, ax, ay
    agents: list  # at each frame: track tokens, names, and rows of x, y, heading, vx, vy, length, width


class Map:
    """Layers of rows, each a dict with "fid" and "shape"."""

    def __init__(self):
        self.layers, self._fids, self.onward = defaultdict(list), count(40_000), defaultdict(dict)
        self.lanes, self.connectors = [], []  # each one's id, its block's, and its centre line

    def add(self, segments, car_parks=(), crosswalks=()):
        """A run of junction segments from one lane to another becomes a connector."""
        entered = {after for segment in segments for after in segment.successors}
        is_lane = [not (s.in_junction and s.successors and n in entered) for n, s in enumerate(segments)]
        beside = np.zeros((len(segments), len(segments)), bool)
        for n, segment in enumerate(segments):
            beside[n, [other for other in segment.neighbours if is_lane[n] and is_lane[other]]] = True
        labels, lane_ids, block_ids, joints = connected_components(beside, False)[1], {}, {}, defaultdict(list)
        for label in np.unique(labels[is_lane]):
            members = np.flatnonzero(labels == label)
            block = self._row("lane_groups_polygons", _merged([segments[n].outline for n in members]))
            for n in members:
                line = shapely.LineString(segments[n].centre)
                trim_m = min(TRIM_M, line.length / 4)
                centre = shapely.get_coordinates(shapely.ops.substring(line, trim_m, line.length - trim_m))
                limit = [np.nan, 11.2, 15.6][label % 3]
                fid = self._row("lanes_polygons", segments[n].outline, lane_group_fid=block, speed_limit_mps=limit)
                self.layers["lanes_polygons"][-1]["lane_fid"] = lane_ids[n] = fid
                self._path(self.lanes, fid, block, centre, lane_fid=fid, lane_connector_fid=np.nan)
                block_ids[n] = block
        centre_of = {fid: centre for fid, _, centre in self.lanes}
        ways = [[n, after] for n in lane_ids for after in segments[n].successors]
        for way in ways:
            if is_lane[way[-1]]:
                joints[block_ids[way[0]], block_ids[way[-1]]].append(way)
            else:
                ways += [[*way, after] for after in segments[way[-1]].successors if after not in way]
        for (start, end), ways in joints.items():
            ends = [(centre_of[lane_ids[way[0]]][-1], centre_of[lane_ids[way[-1]]][0]) for way in ways]
            middles = [[segments[n].centre[1:-1] for n in way[1:-1]] for way in ways]
            lines = [shapely.LineString(np.vstack([a, *m, b])) for (a, b), m in zip(ends, middles, strict=True)]
            outlines = [line.buffer(1.6, cap_style="flat", quad_segs=2) for line in lines]
            joint = self._row(
                "lane_group_connectors", _merged(outlines), from_lane_group_fid=start, to_lane_group_fid=end
            )
            self.onward[start][end] = joint
            for way, line, outline in zip(ways, lines, outlines, strict=True):
                keys = {"exit_lane_fid": lane_ids[way[0]], "entry_lane_fid": lane_ids[way[-1]]}
                fid = self._row("lane_connectors", line, **keys, lane_group_connector_fid=joint, speed_limit_mps=np.nan)
                self._row("gen_lane_connectors_scaled_width_polygons", _merged([outline]), lane_connector_fid=fid)
                centre = shapely.get_coordinates(line)
                self._path(self.connectors, fid, joint, centre, lane_fid=np.nan, lane_connector_fid=fid)
        junctions = shapely.union_all([s.outline.buffer(0.3, quad_segs=1) for s in segments if s.in_junction])
        areas = {"intersections": shapely.get_parts(junctions), "carpark_areas": car_parks, "crosswalks": crosswalks}
        for layer, shapes in areas.items():
            for shape in shapes:
                self._row(layer, shape)

    def write(self, folder):
        """The devkit opens all four locations, so each gets the same map."""
        degrees, path = Transformer.from_crs(CRS, "epsg:4326", always_xy=True), folder / "map.gpkg"
        folder.mkdir(parents=True)
        for layer in ("boundaries", "stop_polygons", "carpark_areas", "walkways"):
            self._row(layer, shapely.box(*CORNER - 5000, *CORNER - 4999))
        for layer, rows in self.layers.items():
            shapes = shapely.transform([row["shape"] for row in rows], degrees.transform, interleaved=False)
            fields = [key for key in rows[0] if key != "shape"]
            columns = [np.array([row[key] for row in rows]) for key in fields]
            options = {"layer": layer, "geometry_type": "Unknown", "crs": "EPSG:4326", "promote_to_multi": False}
            pyogrio.raw.write(path, shapely.to_wkb(shapes), columns, fields, **options)
        meta = [np.array(["projectedCoordSystem"], object), np.array([CRS], object)]
        pyogrio.raw.write(path, None, meta, ["key", "value"], layer="meta")
        for location in LOCATIONS:
            (folder / location / "9.1").mkdir(parents=True)
            (folder / location / "9.1" / path.name).hardlink_to(path)
        path.unlink()
        (folder / "nuplan-maps-v1.0.json").write_text(json.dumps({name: {"version": "9.1"} for name in LOCATIONS}))

    def blocks_under(self, poses):
        """The roadblock at each pose, or None."""
        if not hasattr(self, "_tree"):
            lines = [shapely.get_coordinates(shapely.LineString(c).segmentize(1.0)) for _, _, c in self.lanes]
            steps = np.vstack([np.gradient(line, axis=0) for line in lines])
            self._tree = KDTree(np.hstack([np.vstack(lines), 3 * steps / np.hypot(*steps.T)[:, None]]))
            self._owners = np.repeat([block for _, block, _ in self.lanes], list(map(len, lines)))
        apart, nearest = self._tree.query(
            np.column_stack([poses[:, :2], 3 * np.cos(poses[:, 2]), 3 * np.sin(poses[:, 2])])
        )
        return [int(block) if near else None for block, near in zip(self._owners[nearest], apart < 3, strict=True)]

    def route(self, blocks, run_on=4):
        blocks = [block for block, _ in groupby(filter(None, blocks))]
        for _ in range(run_on if blocks else 0):
            blocks += list(self.onward[blocks[-1]])[:1]
        joined = [step for a, b in pairwise(blocks) for step in (self.onward[a].get(b), b) if step]
        return [str(block) for block in blocks[:1] + joined]

    def _row(self, layer, shape, **columns):
        self.layers[layer].append({"fid": next(self._fids), "shape": shape, **columns})
        return self.layers[layer][-1]["fid"]

    def _path(self, paths, fid, block, centre, **keys):
        paths.append((fid, block, centre))
        self._row("baseline_paths", shapely.LineString(centre), **keys)


def _merged(shapes):
    """One polygon, as each of nuPlan's is."""
    whole = shapely.union_all(shapes).buffer(0.05, quad_segs=1)
    return whole if whole.geom_type == "Polygon" else whole.convex_hull


def log_frames(drive, city, route_frames=ROUTE_FRAMES, route_reach=40):
    """The route changes every `route_frames`. Some routes start ahead of the ego, and some have gaps."""
    rng = np.random.default_rng(list(drive.name.encode()))
    blocks, frames = city.blocks_under(drive.ego), []
    starts = np.array([centre[0] for _, _, centre in city.connectors])
    lit = np.array([fid for fid, _, centre in city.connectors if len(centre) > 2])
    lit_at = starts[[len(centre) > 2 for _, _, centre in city.connectors]]
    for frame, (ego, (tracks, names, rows)) in enumerate(zip(drive.ego, drive.agents, strict=True)):
        if frame % route_frames == 0:
            route, damage = city.route(blocks[frame : frame + route_reach]), rng.integers(4)
            route = [route, route, route[2:] or route, route[:1] + route[4:]][damage]
        token = hashlib.md5(f"{drive.name} {frame}".encode()).hexdigest()[:16]
        ahead = drive.ego[min(frame + 6, len(drive.ego) - 1), 2] - ego[2]
        command = 3 if rng.random() < 0.1 else 1 - int(np.sign(np.sin(ahead)) * (abs(np.sin(ahead)) > 0.15))
        turn, z = np.exp(-1j * ego[2]), np.zeros(len(rows))
        place, pace = ((rows[:, :2] - ego[:2]) @ [1, 1j]) * turn, (rows[:, 3:5] @ [1, 1j]) * turn
        tilted = Rotation.from_euler("XYZ", [*rng.normal(0, 0.02, 2), ego[2]])
        near = lit[np.hypot(*(lit_at - ego[:2]).T) < 60]
        frames.append(
            {
                "token": token,
                "timestamp": 1_620_000_000_000_000 + 500_000 * frame + int(rng.integers(-300, 300)),
                "log_name": drive.name,
                "scene_token": f"{frame // route_frames:016x}",
                "map_location": LOCATIONS[0],
                "roadblock_ids": route,
                "ego2global_translation": np.array([*ego[:2], 230.0]),
                "ego2global_rotation": np.roll(tilted.as_quat(), 1),
                "ego_dynamic_state": ego[3:].tolist(),
                "driving_command": np.eye(4, dtype=int)[command],
                "traffic_lights": [(int(fid), bool((fid // 3 + frame // 7) % 4 == 0)) for fid in near],
                "lidar_path": f"{drive.name}/MergedPointCloud/{token}.pcd",
                "cams": {name: {"data_path": f"{drive.name}/{name}/{token}.jpg", **RIG[name]} for name in CAMERAS},
                "anns": {
                    "gt_boxes": np.column_stack([place.real, place.imag, z, rows[:, 5:], z + 1.6, rows[:, 2] - ego[2]]),
                    "gt_names": np.array(names),
                    "gt_velocity_3d": np.column_stack([pace.real, pace.imag, z]),
                    "instance_tokens": [f"{frame:06x}{n:010x}" for n in range(len(tracks))],
                    "track_tokens": list(tracks),
                },
            }
        )
    return frames


def write_log(root, frames, split="trainval", name=None):
    path = root / "navsim_logs" / split / f"{name or frames[0]['log_name']}.pkl"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(frames, pickle.HIGHEST_PROTOCOL))
    return path


def write_sensors(root, frame, split="trainval", cameras=CAMERAS[:2] + CAMERAS[4:5]):
    """Crude pictures of the frame's boxes, and a cloud as nuPlan writes it, padding included."""
    folder, boxes = root / "sensor_blobs" / split, frame["anns"]["gt_boxes"]
    rng = np.random.default_rng(int(frame["token"], 16))
    for name in cameras:
        image = Image.fromarray(rng.integers(0, 256, (54, 96, 3), np.uint8)).resize((1920, 1080))
        for x, y, *_ in boxes[boxes[:, 0] > 2]:
            corners = np.array([960 - 1500 * y / x, 540] * 2) + np.array([-1, -1, 1, 1]) * 1500 / x
            ImageDraw.Draw(image).rectangle(corners.tolist(), tuple(rng.integers(0, 256, 3)))
        (path := folder / frame["cams"][name]["data_path"]).parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
    points = np.vstack(
        [rng.normal(0, [20, 20, 0.3], (60_000, 3)), *(box[:3] + rng.normal(0.3, 1, (400, 3)) for box in boxes)]
    )
    fields = [*((axis, "f4") for axis in "xyz"), ("intensity", "u1"), ("lidar_info", "u1"), ("ring", "u1")]
    cloud = np.zeros(len(points), fields)
    cloud["x"], cloud["y"], cloud["z"] = points.T
    header = (
        "# .PCD v0.7 - Point Cloud Data file format\nVERSION 0.7\nFIELDS x y z intensity lidar_info ring\n"
        f"SIZE 4 4 4 1 1 1\nTYPE F F F U U U\nCOUNT 1 1 1 1 1 1\nWIDTH {len(cloud)}\nHEIGHT 1\n"
        f"VIEWPOINT 0 0 0 1 0 0 0\nPOINTS {len(cloud)}\nDATA binary\n"
    )
    (path := folder / frame["lidar_path"]).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(header.encode() + cloud.tobytes() + bytes(1000))


def write_filter(path, logs=None, tokens=None):
    def listed(names):
        return "null" if names is None else "".join(f"\n  - '{name}'" for name in names)

    path.write_text(
        "_target_: navsim.common.dataclasses.SceneFilter\n_convert_: 'all'\n\nnum_history_frames: 4\n"
        "num_future_frames: 10\nframe_interval: 1\nhas_route: true\n\nmax_scenes: null\n"
        f"log_names: {listed(logs)}\n\ntokens: {listed(tokens)}\n"
    )
    return path


def write_argoverse(source, root):
    """Every scenario, side by side on one map. Returns each log's frames by its name."""
    city, drives = Map(), []
    for number, file in enumerate(sorted(source.rglob("scenario_*.parquet"))):
        table = {name: np.array(values) for name, values in pyarrow.parquet.read_table(file).to_pydict().items()}
        states = np.column_stack(
            [table[k] for k in ("position_x", "position_y", "heading", "velocity_x", "velocity_y")]
        )
        shift = CORNER + 900.0 * np.array(divmod(number, 4)) - states[table["track_id"] == "AV"][0, :2]
        states[:, :2] += shift
        segments, areas, crosswalks = _argoverse_map(json.loads(next(file.parent.glob("*.json")).read_text()), shift)
        city.add(segments, areas if number % 3 else (), crosswalks)
        drives.append(_argoverse_drive(f"2021.av2_{file.stem[9:17]}", table, states))
    city.write(root / "maps")
    logs = {drive.name: log_frames(drive, city) for drive in drives}
    for frames in logs.values():
        write_log(root, frames)
    return logs


def _argoverse_map(archive, shift):
    def xy(points):
        return np.array([(point["x"], point["y"]) for point in points]) + shift

    lanes = {lane["id"]: lane for lane in archive["lane_segments"].values() if lane["lane_type"] != "BIKE"}
    numbers = {key: number for number, key in enumerate(lanes)}
    ways = {key: np.subtract(*xy(lane["centerline"])[[-1, 0]]) for key, lane in lanes.items()}
    segments = [
        Segment(
            xy(lane["centerline"]),
            _merged([shapely.Polygon(xy(lane["left_lane_boundary"] + lane["right_lane_boundary"][::-1])).buffer(0)]),
            [numbers[after] for after in lane["successors"] if after in lanes],
            [
                numbers[n]
                for n in (lane["left_neighbor_id"], lane["right_neighbor_id"])
                if n in lanes and ways[n] @ ways[key] > 0
            ],
            lane["is_intersection"],
        )
        for key, lane in lanes.items()
    ]
    areas = [
        _merged([shapely.Polygon(xy(area["area_boundary"])).buffer(0)]) for area in archive["drivable_areas"].values()
    ]
    crossings = archive["pedestrian_crossings"].values()
    return segments, areas, [shapely.MultiPoint(xy(c["edge1"] + c["edge2"])).convex_hull for c in crossings]


def _argoverse_drive(name, table, states):
    """Box sizes wobble from frame to frame, and some annotations are dropped."""
    rng, is_ego = np.random.default_rng(0), table["track_id"] == "AV"
    path = states[is_ego]
    velocity = (np.gradient(path[:, :2], 0.1, axis=0) @ [1, 1j]) * np.exp(-1j * path[:, 2])
    smooth = np.convolve(velocity, np.ones(7) / 7, "same")
    acceleration = np.convolve(np.gradient(smooth, 0.1), np.ones(7) / 7, "same")
    ego, agents = np.column_stack([path[:, :3], smooth.real, smooth.imag, acceleration.real, acceleration.imag]), []
    for step in range(10, 100, 5):
        rows = np.flatnonzero((table["timestep"] == step) & ~is_ego & (rng.random(len(states)) > 0.05))
        names = [NAMES.get(kind, "generic_object") for kind in table["object_type"][rows]]
        sizes = np.reshape([SIZES.get(name, (0.6, 0.6)) for name in names], (-1, 2)) * rng.uniform(
            0.9, 1.1, (len(rows), 2)
        )
        agents.append((table["track_id"][rows].tolist(), names, np.hstack([states[rows], sizes])))
    return Drive(name, ego[10:100:5], agents)
