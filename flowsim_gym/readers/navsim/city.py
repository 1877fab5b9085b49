"""One of nuPlan's maps, read from its GeoPackage."""

import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyogrio
import pyogrio.raw
import shapely
from pyproj import Transformer

from flowsim_gym.errors import InputError, MissingError
from flowsim_gym.scenes.atlas import Atlas, region_around
from flowsim_gym.scenes.limits import MAX_EGO_MPS
from flowsim_gym.scenes.polyline import arc_lengths
from flowsim_gym.scenes.roadmap import Lane


@dataclass
class Block:
    """A roadblock, which is a group of lanes side by side, or a connector of two."""

    outline: shapely.Geometry
    connects: bool
    lanes: list[int] = field(default_factory=list)
    onward: list[int] = field(default_factory=list)
    before: list[int] = field(default_factory=list)


class _Layer(NamedTuple):
    ids: list[str]
    shapes: np.ndarray
    columns: dict[str, np.ndarray]

    def keys(self, column: str) -> list[str | None]:
        """Return a column of foreign keys as text. They come as whole numbers, floats or text, and may be null."""
        return [None if key is None or key != key or key == "" else str(int(key)) for key in self.columns[column]]


class City(Atlas):
    """A nuPlan map. Its lanes and lane connectors have one numbering, and so do the two kinds of block."""

    def __init__(self, path: Path) -> None:
        meta, _, _, values = pyogrio.raw.read(path, layer="meta", columns=["key", "value"], read_geometry=False)
        table = dict(zip(meta["fields"], values, strict=True))
        self._path, self._crs = path, dict(zip(table["key"], table["value"], strict=True))["projectedCoordSystem"]
        self.blocks: list[Block] = []
        self.lanes: list[Lane] = []
        self.block_of: list[int] = []  # by lane
        self.block_named: dict[str, int] = {}
        self.connector_named: dict[str, int] = {}
        self.entered_from: dict[int, int] = {}  # the lane before each connector
        self._flaws: list[tuple[str, shapely.Geometry]] = []  # what was left out of the map, and where it is
        self._add_lanes(*self._add_blocks())
        self.lengths_m = [float(arc_lengths(lane.centre)[-1]) for lane in self.lanes]
        self.block_tree = shapely.STRtree([block.outline for block in self.blocks])

        roadblocks = [block.outline for block in self.blocks if not block.connects]
        intersections, car_parks = self._read("intersections").shapes, self._read("carpark_areas").shapes
        has_crosswalks = "crosswalks" in pyogrio.list_layers(path)[:, 0]
        drivable = [*roadblocks, *intersections, *car_parks]  # as NAVSIM counts it
        super().__init__(self.lanes, drivable, intersections, self._read("crosswalks").shapes if has_crosswalks else [])

    def flaws_near(self, poses: np.ndarray) -> list[str]:
        """Return a sentence for each lane or link that was left out around a drive, or at an unknown place."""
        region = shapely.STRtree(region_around(poses[:, :2]))
        return [flaw for flaw, shape in self._flaws if shape.is_empty or len(region.query(shape))]

    def _note_broken_links(self, layer: _Layer, what: str, known: Collection[str], *columns: str) -> None:
        """Record the keys in these columns that name nothing. A null key is no flaw, since maps have edges."""
        for column in columns:
            for name, key, shape in zip(layer.ids, layer.keys(column), layer.shapes, strict=True):
                if key is not None and key not in known:
                    flaw = f"The map's {what} {name} has the {column} {key}, which the map lacks."
                    self._flaws.append((flaw, shape))

    def _read(self, name: str, *columns: str) -> _Layer:
        meta, ids, shapes, values = pyogrio.raw.read(self._path, name, columns=columns, return_fids=True, force_2d=True)
        project = Transformer.from_crs(meta["crs"], self._crs, always_xy=True).transform
        shapes = shapely.transform(shapely.from_wkb(shapes), lambda points: np.column_stack(project(*points.T)))
        if not np.isfinite(shapely.get_coordinates(shapes)).all():
            raise ValueError(f"the layer {name} has points outside its coordinate system")
        if (missing := shapely.is_missing(shapes)).any():  # GDAL gives a damaged shape as it gives an absent one
            column = pyogrio.read_info(self._path, name)["geometry_name"]
            absent = pyogrio.raw.read(self._path, name, where=f'"{column}" IS NULL', return_fids=True)[1]
            if len(absent) < missing.sum():
                raise ValueError(f"the layer {name} has shapes that cannot be read")
        shapes[missing] = shapely.Polygon()
        broken = ~shapely.is_valid(shapes)
        shapes[broken] = shapely.make_valid(shapes[broken])
        return _Layer(list(map(str, ids)), shapes, dict(zip(meta["fields"], values, strict=True)))

    def _add_blocks(self) -> tuple[dict[Any, int], dict[Any, int]]:
        """Read the roadblocks and their connectors, and return the numbers of each kind by their ids."""
        groups = self._read("lane_groups_polygons")
        joints = self._read("lane_group_connectors", "from_lane_group_fid", "to_lane_group_fid")
        self.blocks = [Block(shape, layer is joints) for layer in (groups, joints) for shape in layer.shapes]
        group_named: dict[Any, int] = {name: n for n, name in enumerate(groups.ids)}
        joint_named = {name: len(groups.ids) + n for n, name in enumerate(joints.ids)}
        self.block_named = joint_named | group_named
        self._note_broken_links(joints, "roadblock connector", group_named, "from_lane_group_fid", "to_lane_group_fid")
        ends = zip(joints.keys("from_lane_group_fid"), joints.ids, joints.keys("to_lane_group_fid"), strict=True)
        for start, name, end in ends:
            for a, b in [(group_named.get(start), joint_named[name]), (joint_named[name], group_named.get(end))]:
                if a is not None and b is not None:
                    self.blocks[a].onward.append(b)
                    self.blocks[b].before.append(a)
        return group_named, joint_named

    def _add_lanes(self, group_named: dict[Any, int], joint_named: dict[Any, int]) -> None:
        lanes = self._read("lanes_polygons", "lane_group_fid", "speed_limit_mps")
        keys = "exit_lane_fid", "entry_lane_fid", "lane_group_connector_fid"
        connectors = self._read("lane_connectors", *keys, "speed_limit_mps")
        widened = self._read("gen_lane_connectors_scaled_width_polygons", "lane_connector_fid")
        outline_of = dict(zip(widened.keys("lane_connector_fid"), widened.shapes, strict=True))
        self._note_broken_links(connectors, "lane connector", set(lanes.ids), *keys[:2])
        paths = self._read("baseline_paths", "lane_fid", "lane_connector_fid")

        def add(layer: _Layer, outlines: Iterable[Any], blocks: Iterable[int | None], path_key: str) -> dict[Any, int]:
            """Add a layer's lanes, and return their numbers by id.

            A lane that lacks a part is left out, and recorded as a flaw. NAVSIM itself fails wherever it meets one.
            """
            path_of, named = dict(zip(paths.keys(path_key), paths.shapes, strict=True)), {}
            limits = np.nan_to_num(layer.columns["speed_limit_mps"].astype(float))
            if not ((limits >= 0) & (limits <= MAX_EGO_MPS)).all():
                raise ValueError("a speed limit is negative or huge")
            what = "lane" if layer is lanes else "lane connector"
            for name, shape, outline, block, limit in zip(
                layer.ids, layer.shapes, outlines, blocks, limits, strict=True
            ):
                has_path = name in path_of and path_of[name].length > 0
                if not has_path or outline is None or block is None:
                    part = "roadblock" if block is None else "outline" if has_path else "baseline path"
                    self._flaws.append((f"The map's {what} {name} is left out, because it has no {part}.", shape))
                else:
                    named[name] = len(self.lanes)
                    self.blocks[block].lanes.append(len(self.lanes))
                    self.block_of.append(block)
                    centre = shapely.get_coordinates(path_of[name])
                    self.lanes.append(Lane(centre, outline, limit, neighbours=self.blocks[block].lanes))
            return named

        lane_named = add(lanes, lanes.shapes, map(group_named.get, lanes.keys("lane_group_fid")), "lane_fid")
        starts, ends, joints = map(connectors.keys, keys)
        outlines = map(outline_of.get, connectors.ids)
        self.connector_named = add(connectors, outlines, map(joint_named.get, joints), "lane_connector_fid")
        for start, connector, end in zip(starts, map(self.connector_named.get, connectors.ids), ends, strict=True):
            if connector is not None and start in lane_named:
                self.lanes[lane_named[start]].successors.append(connector)
                self.entered_from[connector] = lane_named[start]
            if connector is not None and end in lane_named:
                self.lanes[connector].successors.append(lane_named[end])
        if not self.lanes:
            raise ValueError("it has no lanes")


def open_city(location: str, files: dict[str, Path]) -> City:
    if location not in files or not files[location].is_file():
        place = files.get(location, f"the location {location!r}")
        raise MissingError(f"There is no map at {place}. Download nuPlan's maps, and check NUPLAN_MAPS_ROOT or --maps.")
    return _read_city(files[location], files[location].stat().st_mtime_ns)


@lru_cache(4)
def _read_city(path: Path, written_at: int) -> City:
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # GDAL's, on the file's dialect
            return City(path)
    except (RuntimeError, ValueError, LookupError, TypeError, OverflowError, shapely.errors.ShapelyError) as error:
        raise InputError(f"{path} is damaged or is not a nuPlan map ({error!r:.200}). Download it again.") from error
