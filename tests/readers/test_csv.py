"""`flowsim convert csv` on made-up drives as people save them, and on real ones against their own files."""

import csv
import json
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.paths import shared

from flowsim_gym.errors import FlowSimError
from flowsim_gym.readers.csv import convert
from flowsim_gym.readers.csv.convert import convert_csv
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.cameras import cameras_of
from flowsim_gym.scenes.heights import box_heights, ego_heights
from flowsim_gym.scenes.scene import KINDS, track_rows
from flowsim_gym.scenes.sensors import SensorLog
from flowsim_gym.storage.store import Store

FRONT = {
    "width": 16,
    "height": 8,
    "intrinsics": [[12.0, 0, 8], [0, 12.0, 4], [0, 0, 1]],
    "ego_from_camera": [[0, 0, 1, 1.5], [-1, 0, 0, 0], [0, -1, 0, 1.6], [0, 0, 0, 1]],
}


def write_drive(folder, frames=range(31), image="{:04d}.jpg"):
    """At 10 Hz, the ego drives at 8 m/s up a slope, behind the car "007" at 6 m/s and past the pedestrian "7"."""
    (folder := Path(folder)).mkdir(parents=True)
    ego, boxes = ["frame,t,x,y,z,heading,pitch,roll"], ["frame,track,kind,x,y,z,heading,length,width,height"]
    for n, frame in enumerate(frames):
        ego.append(f"{frame},{100 + n / 10:.1f},{0.8 * n:.2f},-2.0,{n / 100},0.0,-0.0125,0.0")
        boxes.append(f"{frame},007,vehicle,{30 + 0.6 * n:.2f},-2.0,1.25,0.0,4.5,2.0,1.5")
        boxes.append(f"{frame},7,pedestrian,15.0,-7.5,1.0,1.57,0.7,0.7,1.8")
    (folder / "ego.csv").write_text("\n".join(ego) + "\n")
    (folder / "boxes.csv").write_text("\n".join(boxes) + "\n")
    if image:
        (folder / "cameras.json").write_text(json.dumps({"front": FRONT}))
        (folder / "front").mkdir()
        for frame in frames:
            Image.new("RGB", (16, 8)).save(folder / "front" / image.format(frame))
    return folder


def edit(path, change):
    changed = change(path.read_text())
    path.write_bytes(changed if isinstance(changed, bytes) else changed.encode())


def each_line(change, first=0):
    return lambda text: "\n".join(change(line) if n >= first else line for n, line in enumerate(text.splitlines()))


def swap(old, new):
    return lambda text: text.replace(old, new, 1)


def shuffled(text):
    header, *rows = text.splitlines()
    return "\n".join([header, *random.Random(0).sample(rows, len(rows))])


def german(text):
    return text.replace(",", ";").replace(".", ",")


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def drive(tmp_path):
    return write_drive(tmp_path / "drive")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return convert_csv(write_drive(folder / "drive"), folder / "store")[0]


def test_a_drive_keeps_its_speeds_heights_tracks_and_images(flowsim, drive):
    report = flowsim("convert", "csv", "drive", "store")
    assert (report["scenes"], report["frames"], report["split"]) == (1, 7, "drive") and "skipped" not in report
    scene, times_s = Store("store")[0], np.arange(7) / 2
    np.testing.assert_allclose(scene.ego[:, :2] + scene.origin, np.column_stack([8 * times_s, [-2] * 7]), atol=1e-4)
    np.testing.assert_allclose(scene.ego[:, c.SPEED], 8, atol=1e-3)
    np.testing.assert_allclose(ego_heights(scene), [[time / 10, -0.0125, 0] for time in times_s], atol=1e-5)
    assert sorted(scene.bodies[:, c.KIND]) == [c.VEHICLE, c.PEDESTRIAN] and scene.anchors.any() and not scene.has_map
    car = scene.bodies[track_rows(scene.bodies)[0], c.KIND] == c.VEHICLE
    np.testing.assert_allclose(scene.tracks[car, c.VX], 6, atol=1e-3)
    np.testing.assert_allclose(box_heights(scene)[car], [[1.25, 1.5]] * 7)
    assert SensorLog(scene, Path(Store("store").sensor_folder)).path("front", 3) == drive / "front/0015.jpg"
    assert cameras_of(scene)["front"].ego_from_camera.tolist() == FRONT["ego_from_camera"]


SAME = {
    "byte order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "semicolons and decimal commas": german,
    "sep line": lambda text: "sep=;\n" + german(text),
    "tabs": lambda text: text.replace(",", "\t"),
    "quoted decimal commas": each_line(lambda line: '"' + german(line).replace(";", '","') + '"'),
    "titles": lambda text: 'Drive "one, 2026\nExported,2026-01-05\n,,\n\n' + text,
    "blank rows": lambda text: text.replace("\n", "\n \n,,,\n"),
    "header case and spaces": lambda text: text.replace("frame,", " Frame , ").replace(",x,y,z,", ",X ,Y,Z,"),
    "units in the header": swap(",x,y,z,heading", ",x (m),y_m,Z [m],heading (rad)"),
    "values' case and spaces": lambda text: text.replace("vehicle", " Vehicle ").replace(",007", ", 007 "),
    "minus signs": lambda text: text.replace("-", "\N{MINUS SIGN}"),
    "frames with a point": each_line(swap(",", ".0,"), first=1),
    "reversed columns": each_line(lambda line: ",".join(line.split(",")[::-1])),
    "extra columns": lambda text: each_line(lambda line: f',{line},"a,\nb",')(text).replace('"a,\nb"', "x_deg", 1),
    "any order of rows": shuffled,
}


@pytest.mark.parametrize("form", SAME)
def test_tables_read_the_same_however_they_were_saved(drive, clean, tmp_path, form):
    for name in ("ego.csv", "boxes.csv"):
        edit(drive / name, SAME[form])
    assert pickle.dumps(convert_csv(drive, tmp_path / "store")[0]) == pickle.dumps(clean)


WRONG = [
    ("ego.csv", swap("0.80", "n/a"), "ego.csv, line 3, column x: 'n/a' is not a number. Give metres"),
    ("ego.csv", lambda text: "Title\n\n" + text.replace("0.80", "inf", 1), "line 5, column x: 'inf' is not"),
    ("ego.csv", swap(",0.01,", ",,"), "line 3, column z: the empty cell is not a number"),
    ("ego.csv", swap("\n1,", "\n0,"), "line 3, column frame: '0' is in line 2 too"),
    ("ego.csv", swap("\n1,", "\n1.5,"), "line 3, column frame: '1.5' is not a whole number"),
    ("ego.csv", swap("\n1,", "\n1e999999,"), "line 3, column frame: '1e999999' is not a whole number"),
    ("ego.csv", swap("100.1", "1E+02"), "line 3, column t: '1E+02' is not after the time of the frame before"),
    ("ego.csv", swap(",t,", ",time,"), "lacks the column t: its line 1 is 'frame,time,"),
    ("ego.csv", swap("pitch", "pitch (deg)"), "the column 'pitch (deg)' must be in radians"),
    ("ego.csv", swap("roll", "X"), "two columns are named x"),
    ("ego.csv", lambda text: text.replace(".", ","), "line 2: it has 15 cells, and the header has 8"),
    ("ego.csv", lambda text: text[:-20], "line 32: it has 5 cells"),
    ("ego.csv", lambda text: german(text).replace("0,80", "1.234"), "has a comma, but '1.234' in line 3 has a point"),
    ("ego.csv", lambda _: 'frame,t,x,y,heading\n0,0,"1,234",0,0', "'1,234' may have a decimal comma or a comma"),
    ("ego.csv", lambda text: "\n".join(sorted(text.splitlines())), "line 1: this row of numbers stands above"),
    ("ego.csv", lambda text: text.splitlines()[0], "has no rows below its header"),
    ("ego.csv", lambda text: text.encode("utf-16"), "ego.csv, line 1: this is not UTF-8 text"),
    ("ego.csv", swap("103.0", "900.0"), "ego.csv: It has no frame for 797.1 s after frame 29"),
    ("boxes.csv", swap("height", "heigth"), "Rename it to 'height'"),
    ("boxes.csv", swap("1.57", "90"), "line 3, column heading: '90' is not from -6.31 to 6.31. Give it in radians"),
    ("boxes.csv", swap("4.5", "-4.5"), "line 2, column length: '-4.5' is not from 0 to 200"),
    ("boxes.csv", lambda _: "", "boxes.csv is empty"),
    ("boxes.csv", swap(",007,", ",,"), "boxes.csv, line 2, column track: the empty cell is no id"),
    ("boxes.csv", swap(",007,", ",#N/A,"), "line 2, column track: '#N/A' is no id"),
    ("boxes.csv", swap(",007,", ",7,"), "line 3, column track: '7' has another box at frame 0, in line 2"),
    ("boxes.csv", swap(",007,", ',"007,'), "line 2: it is not valid CSV"),
    ("boxes.csv", swap("vehicle", "lorry"), "line 2, column kind: 'lorry' is not known. Write one of vehicle"),
    ("boxes.csv", swap("\n0,", "\n31,"), "line 2, column frame: '31' is not among the frames of ego.csv, 0 to 30"),
    ("cameras.json", swap("}}", "},}"), "cameras.json, line 1, column"),
    ("cameras.json", lambda text: text[:-1] + "," + text[1:], "It gives 'front' 2 times"),
    ("cameras.json", lambda _: json.dumps(FRONT), "It must give each camera under its name"),
    ("cameras.json", swap("front", "../front"), "must have the name of its folder"),
    ("cameras.json", swap("front", "rear"), "rear has no images"),
    ("cameras.json", swap("12.0", "null"), "cameras.json: The intrinsics of camera 'front' must be"),
    ("cameras.json", swap("16", "32"), "0000.jpg has 16 x 8 pixels, but cameras.json gives 32 x 8"),
    ("cameras.json", lambda text: text + " " * 1_100_000, "has 1.1 MB, and the limit is 1 MB"),
]


@pytest.mark.parametrize(("file", "change", "message"), WRONG, ids=[message[:50] for *_, message in WRONG])
def test_a_mistake_is_named_with_its_place(drive, tmp_path, file, change, message):
    edit(drive / file, change)
    with pytest.raises(FlowSimError) as raised:
        convert_csv(drive, tmp_path / "store")
    assert message in str(raised.value)


def test_no_damage_to_a_file_raises_an_unexpected_error(tmp_path):
    drive, rng = write_drive(tmp_path / "drive", range(12)), random.Random(0)
    pieces, refused = [b"", b",", b'"', b"\n", b"\0", b";", b"-", b"e99", b"\xff", b"{", b"nan"], 0
    for case in range(60):
        path = drive / rng.choice(["ego.csv", "boxes.csv", "cameras.json"])
        at = rng.randrange(len(whole := path.read_bytes()))
        path.write_bytes(whole[:at] + rng.choice(pieces) + whole[at + rng.randrange(3) :])
        try:
            convert_csv(drive, tmp_path / f"store{case}")
        except FlowSimError as error:
            assert "unexpected error" not in str(error)
            refused += 1
        path.write_bytes(whole)
    assert refused > 30


@pytest.mark.parametrize(
    ("frames", "image"),
    [(range(95, 126), "{}.png"), (range(7, 100, 3), "{:06d}.JPEG"), (range(10**18, 10**18 + 31), "{}.jpg")],
)
def test_frames_may_have_any_numbers_and_images_any_padding(tmp_path, clean, frames, image):
    drive = write_drive(tmp_path / "drive", frames, image)
    for stray in (".DS_Store", "._0000.jpg", "Thumbs.db"):
        (drive / "front" / stray).touch()
    scene = convert_csv(drive, tmp_path / "store")[0]
    assert (scene.ego == clean.ego).all() and (scene.tracks == clean.tracks).all()
    assert SensorLog(scene, drive).files["front"] == [f"front/{image.format(frame)}" for frame in frames[::5]]


def test_a_missing_image_is_reported_and_found_when_it_arrives(drive, tmp_path):
    image = (drive / "front/0010.jpg").rename(tmp_path / "late.jpg")
    store = convert_csv(drive, tmp_path / "store")
    assert "1 of the 31 images of front were missing, such as 0010.jpg" in store.describe()["skipped"][0]["why"]
    assert np.flatnonzero(~SensorLog(store[0], drive).present("front")).tolist() == [2]
    image.rename(drive / "front/0010.jpg")
    assert SensorLog(convert_csv(drive, tmp_path / "store")[0], drive).present("front").all()


def test_images_that_cannot_be_matched_or_read_are_refused(flowsim, drive):
    (drive / "front/0000.jpg").rename(drive / "front/0031.jpg")
    assert "numbered 1 to 31, but the frames in ego.csv are 0 to 30" in flowsim("convert", "csv", drive, "store")
    (drive / "front/0000.jpg").touch()
    assert "0000.jpg cannot be read as an image" in flowsim("convert", "csv", drive, "store")
    (drive / "front/0.png").touch()
    assert "two images of frame 0, 0.png and 0000.jpg" in flowsim("convert", "csv", drive, "store")


@pytest.mark.parametrize("boxes", [None, "frame,track,kind,x,y,heading,length,width\n"])
def test_the_ego_alone_is_enough(tmp_path, clean, boxes):
    drive = write_drive(tmp_path / "drive", image=None)
    (drive / "boxes.csv").write_text(boxes) if boxes else (drive / "boxes.csv").unlink()
    edit(drive / "ego.csv", each_line(lambda line: ",".join(line.split(",")[:4]) + ",,0,,", first=1))
    store = convert_csv((drive / "ego.csv").rename(drive / "EGO.CSV"), tmp_path / "store")
    assert (store[0].ego == clean.ego).all() and not len(store[0].bodies) and not ego_heights(store[0]).any()
    assert store.sensor_folder is None and "alone on the road" in store.skipped[0].reason


def test_a_box_may_lack_its_height(drive, tmp_path):
    edit(drive / "boxes.csv", lambda text: text.replace(",1.8\n", ",\n"))
    assert np.unique(box_heights(convert_csv(drive, tmp_path / "store")[0])[:, 1]).tolist() == [1.5, 1.75]


def test_a_drive_is_held_out_by_a_folder_above_it_or_by_being_named_as_a_split(tmp_path):
    for name in ("Val 2024/a", "brake test", "held_out/b", "test"):
        write_drive(tmp_path / "all" / name, image=None)
    assert convert_csv(tmp_path / "all", tmp_path / "store").splits == ["val 2024", "all", "held_out", "test"]


def test_a_folder_of_drives_keeps_their_splits_and_passes_over_strays(flowsim, tmp_path):
    for name in ("train/a", "test/a", ".trash/a", "$RECYCLE.BIN/a"):
        write_drive(f"all/{name}")
    write_drive("all/b", image=None)
    Path("all/notes").mkdir()
    Path("all/notes/loop").symlink_to(tmp_path / "all")
    Path("all/readme.txt").touch()
    Path("all/train/a/cameras.json").unlink()
    report = flowsim("convert", "csv", "all", "all/store", "--split", "mine", "--ego-length-m", 4, "--wheelbase-m", 2.5)
    store = Store("all/store")
    assert store.names == ["b", "test/a", "train/a"] and store.splits == ["mine", "test", "train"]
    assert [row["why"] for row in report["skipped"]] == ["front/ is not read, as no cameras.json names it."]
    assert SensorLog(store[1], Path(store.sensor_folder)).present("front").all()
    assert store[0].vehicle[:3] == pytest.approx([4, 2.297, 2.5])
    assert flowsim("convert", "csv", "all/test/a", "one")["split"] == "test"
    assert "There is no ego.csv in or under" in flowsim("convert", "csv", "all/test/a/front", "none")
    assert "ego_width_m must be from" in flowsim("convert", "csv", "all", "none", "--ego-width-m", 180)


def test_a_bad_drive_can_be_skipped_and_added_later(flowsim):
    write_drive("all/a")
    ego = (write_drive("all/b") / "ego.csv").rename("ego.csv")
    assert "b/ego.csv is missing" in flowsim("convert", "csv", "all", "store")
    assert flowsim("convert", "csv", "all", "store", "--skip-bad-logs")["skipped"][0]["log"] == "b"
    ego.rename("all/b/ego.csv")
    assert flowsim("convert", "csv", "all", "store")["scenes"] == 2


def test_a_finished_store_is_neither_changed_nor_passed_off_as_changed_files(flowsim, drive):
    report, before = flowsim("convert", "csv", drive, "store"), files_in("store")
    assert flowsim("convert", "csv", drive, "store") == report
    changed = "a finished store, since which 'drive' is new or has other files or options"
    assert changed in flowsim("convert", "csv", drive, "store", "--ego-width-m", 2)
    assert "the split 'drive', not 'val'" in flowsim("convert", "csv", drive, "store", "--split", "val")
    assert "with the images of" in flowsim("convert", "csv", shutil.copytree(drive, "night/drive"), "store")
    for name, change in {"ego.csv": ("0.80", "0.81"), "boxes.csv": ("4.5", "4,"), "cameras.json": ("12", "13")}.items():
        edit(drive / name, swap(*change))
        assert changed in flowsim("convert", "csv", drive, "store", "--skip-bad-logs")
        edit(drive / name, swap(*change[::-1]))
    assert files_in("store") == before


def test_an_interrupted_conversion_resumes_and_reads_changed_drives_again(tmp_path, monkeypatch):
    drives, read, read_drive = [write_drive(tmp_path / "all" / name) for name in "abc"], [], convert.read_drive

    def interrupted(folder, *arguments):
        read.append(folder.name)
        if len(read) == 3:
            raise KeyboardInterrupt
        return read_drive(folder, *arguments)

    monkeypatch.setattr(convert, "read_drive", interrupted)
    with pytest.raises(KeyboardInterrupt):
        convert_csv(tmp_path / "all", tmp_path / "store")
    edit(drives[0] / "boxes.csv", lambda text: text.replace("4.5,", "5.5,"))
    store = convert_csv(tmp_path / "all", tmp_path / "store")
    assert read == list("abcac") and [scene.bodies[:, c.LENGTH].max() for scene in store] == [5.5, 4.5, 4.5]


@pytest.mark.shared
def test_real_drives_agree_with_their_files(tmp_path):
    root = shared("data/cameras")
    store = convert_csv(root, tmp_path)
    assert store.names == sorted(path.parent.name for path in root.glob("*/ego.csv")) and not store.skipped
    for scene in store:
        folder, ticks_s = root / scene.name, np.arange(len(scene.ego)) * c.FRAME_S
        ego = np.genfromtxt(folder / "ego.csv", delimiter=",", names=True)
        times_s = ego["t"] - ego["t"][0]
        assert abs(times_s[-1] - ticks_s[-1]) < c.FRAME_S and scene.anchors.mean() > 0.7
        path = np.column_stack([np.interp(ticks_s, times_s, ego[key]) for key in ("x", "y", "z", "pitch", "roll")])
        np.testing.assert_allclose(np.hstack([scene.ego[:, :2] + scene.origin, ego_heights(scene)]), path, atol=0.03)
        speeds = np.hypot(np.diff(ego["x"]), np.diff(ego["y"])) / np.diff(times_s)
        errors = scene.ego[:, c.SPEED] - np.interp(ticks_s, (times_s[1:] + times_s[:-1]) / 2, speeds)
        assert np.abs(errors).mean() < 0.15

        tracks, (agent, frame), compared = {}, track_rows(scene.bodies), 0
        for row in csv.DictReader((folder / "boxes.csv").read_text().splitlines()):
            time_s = times_s[ego["frame"] == int(row["frame"])][0]
            tracks.setdefault((row["track"], row["kind"]), []).append([time_s, *(float(row[key]) for key in "xyz")])
        centres = np.column_stack([scene.tracks[:, :2] + scene.origin, box_heights(scene)[:, 0]])
        for (_, kind), rows in tracks.items():
            when_s, *place = np.array(sorted(rows)).T
            for tick in np.flatnonzero((ticks_s >= when_s[0]) & (ticks_s <= when_s[-1])):
                if np.abs(when_s - ticks_s[tick]).min() < 0.11:
                    ours = centres[(frame == tick) & (scene.bodies[agent, c.KIND] == KINDS[kind][c.KIND])]
                    theirs = [np.interp(ticks_s[tick], when_s, values) for values in place]
                    assert np.linalg.norm(ours - theirs, axis=1).min() < 0.03
                    compared += 1
        assert compared > 0.8 * len(scene.tracks)

        calibration, log = json.loads((folder / "cameras.json").read_text()), SensorLog(scene, root)
        assert cameras_of(scene).keys() == calibration.keys()
        for name, camera in cameras_of(scene).items():
            assert all(np.array_equal(getattr(camera, key), value) for key, value in calibration[name].items())
            shown_s = [times_s[ego["frame"] == int(Path(file).stem)][0] for file in log.files[name]]
            assert log.present(name).all() and np.abs(shown_s - ticks_s).max() < 0.51 * np.diff(times_s).max()
