"""A small nuScenes download with a map expansion: two drives through one junction, which no axis lies along.

Each arm has two lanes in and two out, and traffic keeps right. Places are complex numbers, around the junction.
"""

import json
from collections import defaultdict

import numpy as np
from PIL import Image

LOCATION, START_US = "boston-seaport", 1_533_000_000_000_000
CENTRE, TILT = 200 + 150j, 0.4
ARM_M, MOUTH_M, LANE_M, SPEED_MPS = 120.0, 12.0, 3.5, 6.0
TIMES_S = np.cumsum([0, *[0.5, 0.4, 0.5, 0.6] * 6])
ASIDE_M = [LANE_M / 2, 1.5 * LANE_M]  # of the inner and the outer lane
PARKED = {"vehicle.bicycle": ["riderless"], "vehicle.motorcycle": [], "movable_object.barrier": [], "animal": []}


def on_map(place, arm=0):
    """Arm 0 comes in from the west, and the others follow anticlockwise."""
    at = CENTRE + place * np.exp(1j * (TILT + arm * np.pi / 2))
    return [at.real, at.imag]


def expansion():
    city = defaultdict(list, version="1.3", canvas_edge=[400, 300], arcline_path_3={}, connectivity={})

    def nodes(places, arm):
        first = len(city["node"])
        city["node"] += [
            dict(zip(("token", "x", "y"), [f"n{first + n}", *on_map(p, arm)], strict=True))
            for n, p in enumerate(places)
        ]
        return [node["token"] for node in city["node"][first:]]

    def polygon(low, high, arm=0, hole=()):
        corners = [low, complex(high.real, low.imag), high, complex(low.real, high.imag)]
        row = {"exterior_node_tokens": nodes(corners, arm), "holes": [{"node_tokens": nodes(hole, arm)}]}
        city["polygon"].append(row | {"token": f"p{len(city['polygon'])}"})
        return city["polygon"][-1]["token"]

    def way(layer, token, outline, arm, start, onward, shape="LSL", radius=999.0, lengths=(0, ARM_M - MOUTH_M, 0)):
        dividers = {"left_lane_divider_segments": [], "right_lane_divider_segments": []}
        city[layer].append({"token": token, "polygon_token": outline} | dividers)
        pose = [*on_map(start, arm), TILT + arm * np.pi / 2]
        city["arcline_path_3"][token] = [
            {"start_pose": pose, "shape": shape, "radius": radius, "segment_length": lengths}
        ]
        city["connectivity"][token] = {"incoming": [], "outgoing": onward}

    junction = polygon(-MOUTH_M * (1 + 1j), MOUTH_M * (1 + 1j))
    city["road_segment"].append({"token": "junction", "polygon_token": junction, "is_intersection": True})
    city["drivable_area"].append({"token": "middle", "polygon_tokens": [junction, None]})
    city["polygon"].append({"token": None, "exterior_node_tokens": [], "holes": []})
    for arm in range(4):
        road = polygon(-ARM_M - 12j, -MOUTH_M + 12j, arm, hole=[-60 + 8j, -40 + 8j, -50 + 11j])
        city["drivable_area"].append({"token": f"area{arm}", "polygon_tokens": [road]})
        city["road_segment"].append({"token": f"road{arm}", "polygon_token": road, "is_intersection": False})
        city["ped_crossing"].append({"token": f"zebra{arm}", "polygon_token": polygon(-17 - 7j, -14 + 7j, arm)})
        for n, aside in enumerate(ASIDE_M):
            right, left, mouth = -1j * (aside + LANE_M / 2), -1j * (aside - LANE_M / 2), -MOUTH_M - 1j * aside
            turns = [f"{turn}{arm}{n}" for turn in ("straight", "left", "right")]
            outline = polygon(right - ARM_M, left - MOUTH_M, arm)
            way("lane", f"in{arm}{n}", outline, arm, -ARM_M - 1j * aside, [*turns, "not in the map"])
            way("lane", f"out{arm}{n}", polygon(right + MOUTH_M, left + ARM_M, arm), arm, MOUTH_M - 1j * aside, [])
            way("lane_connector", turns[0], junction, arm, mouth, [f"out{arm}{n}"], lengths=(0, 2 * MOUTH_M, 0))
            for token, side, shape in [(turns[1], 1, "LSL"), (turns[2], -1, "RSR")]:
                radius, onward = MOUTH_M + side * aside, [f"out{(arm + side) % 4}{n}"]
                way("lane_connector", token, junction, arm, mouth, onward, shape, radius, (radius * np.pi / 2, 0, 0))
    empty = "line", "road_block", "walkway", "stop_line", "carpark_area", "road_divider", "lane_divider"
    return city | dict.fromkeys([*empty, "traffic_light"], ())


def placed(place, heading):
    turn = (heading + TILT) / 2
    return {"translation": [*on_map(place), 0.0], "rotation": [np.cos(turn), 0.0, 0.0, np.sin(turn)]}


def turning_left(time_s):
    """In the inner lane, from 50 m before the junction."""
    along, radius = SPEED_MPS * time_s - 50, MOUTH_M + ASIDE_M[0]
    angle = np.clip(along / radius, 0, np.pi / 2)
    return placed(MOUTH_M * (1j - 1) + (along - radius * angle - 1j * radius) * np.exp(1j * angle), angle)


def going_straight(time_s):
    """In the outer lane, 0.5 m/s faster each second."""
    return placed(SPEED_MPS * time_s + time_s**2 / 4 - 70 - 1j * ASIDE_M[1], 0.0)


def write_download(root):
    """The split mini_val. Only the first drive has boxes, and neither has a CAN bus."""
    tables = defaultdict(list, visibility=[])
    tables["log"] = [{"token": "log", "location": LOCATION}]
    tables["map"] = [{"token": "map", "filename": "maps/mask.png", "log_tokens": ["log"]}]
    tables["sensor"] = [{"token": "lidar", "channel": "LIDAR_TOP", "modality": "lidar"}]
    tables["calibrated_sensor"] = [{"token": "top", "sensor_token": "lidar", "camera_intrinsic": []} | placed(0, 0)]
    tables["attribute"] = [{"token": "riderless", "name": "cycle.without_rider"}]
    tables["category"] = [{"token": name, "name": name} for name in PARKED]
    tables["instance"] = [{"token": name, "category_token": name} for name in PARKED]
    for name, drive in [("scene-0103", turning_left), ("scene-0916", going_straight)]:
        tokens = [f"{name}-{frame}" for frame in range(len(TIMES_S))]
        scene = {"token": name, "name": name, "log_token": "log", "first_sample_token": tokens[0]}
        tables["scene"].append(scene | {"nbr_samples": len(tokens)})
        for token, following, time_s in zip(tokens, [*tokens[1:], ""], TIMES_S, strict=True):
            row = {"token": token, "timestamp": START_US + round(time_s * 1e6)}
            tables["sample"].append(row | {"next": following})
            tables["ego_pose"].append(row | drive(time_s))
            links = {"sample_token": token, "ego_pose_token": token, "calibrated_sensor_token": "top"}
            tables["sample_data"].append(row | links | {"is_key_frame": True, "filename": f"samples/{token}.bin"})
    for n, (name, attributes) in enumerate(PARKED.items()):
        box = {"token": name, "instance_token": name, "sample_token": "scene-0103-0", "prev": "", "next": ""}
        tables["sample_annotation"].append(box | placed(5 * n - 40 - 10j, 0) | {"size": [1, 1 + n, 1]})
        tables["sample_annotation"][-1]["attribute_tokens"] = attributes
    files = {f"v1.0-mini/{name}": rows for name, rows in tables.items()} | {f"maps/expansion/{LOCATION}": expansion()}
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / f"{name}.json").write_text(json.dumps(content))
    Image.new("L", (4000, 3000), 255).save(root / "maps/mask.png", compress_level=1)
    return root
