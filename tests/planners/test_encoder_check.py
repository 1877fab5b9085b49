"""An encoder that changes while its weights stay the same."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from support.guests import Parts, Tracker
from support.rigs import rigged_copy
from support.roads import CPU
from torch import nn
from torch.nn import functional

from flowsim_gym import Planner, Tokens, check_planner, make_scene, save_scenes
from flowsim_gym.errors import InputError, MismatchError
from flowsim_gym.files import dump_header
from flowsim_gym.latent import training
from flowsim_gym.latent.recipes import training_settings
from flowsim_gym.planners.encoding import encode_store, open_latents
from flowsim_gym.planners.sensor_inputs import encoder_inputs
from flowsim_gym.planners.signature import distance, sketch
from flowsim_gym.scenes.sensors import pack_sensors

ID = "FlowSim-NavSim-v0"
CHANGED = "no longer encodes as it did"
MENDS = {
    "channels swapped": lambda image: image.flip(1),
    "mirrored": lambda image: image.flip(3),
    "centred": lambda image: image - 0.45,
    "3% brighter": lambda image: 1.03 * image,
    "blurred": lambda image: functional.avg_pool2d(image, 5, 1, 2),
    "cropped": lambda image: image[:, :, 4:],
}


class Camera(Planner):
    latent_spec, sensors, fingerprint, poses = Tokens(16, 6), {"front": (0,)}, "camera", 2

    def __init__(self, prepare=torch.clone, read=np.load):
        super().__init__()
        torch.manual_seed(0)
        self.prepare, self.read, self.encoder, self.head = prepare, read, nn.Conv2d(3, 6, 3), nn.Linear(96, 6)

    def read_sensors(self, log, frame):
        return {"image": torch.tensor(self.read(log.path("front", frame)).copy())}

    def encode(self, sensors):
        return (
            functional.adaptive_avg_pool2d(self.encoder(self.prepare(sensors["image"] / 255)).relu(), 4).flatten(2).mT
        )

    def decode(self, latent, status, state, generator):
        return {"plan": self.head(latent.flatten(1)).view(-1, 2, 3)}, state


@pytest.fixture
def filmed(store, tmp_path):
    """Two scenes with an image at each frame, encoded."""
    (tmp_path / "images").mkdir()
    rng, files = np.random.default_rng(0), [f"{frame}.npy" for frame in range(33)]
    for file in files:
        np.save(tmp_path / "images" / file, rng.integers(256, size=(3, 6, 8), dtype=np.uint8).repeat(4, 1).repeat(4, 2))
    recording = store[0].recording._replace(sensors=pack_sensors({"front": files}, {}))
    scenes = [replace(store[index], recording=recording) for index in range(2)]
    saved = save_scenes(tmp_path / "scenes", scenes, split="train", sensor_folder=tmp_path / "images")
    encode_store(saved, Camera(), CPU)
    return saved


def unsign(latents):
    """Make latents what version 1 stored."""
    header = json.loads((latents.folder / "latents.json").read_text())
    kept = {key: header[key] for key in ("planner", "store", "parent_gap")}
    (latents.folder / "latents.json").write_text(dump_header("latents", 1, **kept))


def train(store, out, monkeypatch):
    for name in ("SURVEYED_PAIRS", "PROBED_PAIRS", "VALIDATED_PAIRS"):
        monkeypatch.setattr(training, name, 4)
    return training.train_predictor(store, Camera(), out, training_settings(Camera(), steps=1, batch=4, width=8), CPU)


@pytest.mark.parametrize("at_hand", [True, False], ids=["with the files", "without them"])
def test_mended_preprocessing_is_refused_and_nothing_is_lost(filmed, at_hand):
    before = {file: file.read_bytes() for file in filmed.path.glob("latents/*/*")}
    if not at_hand:
        shutil.rmtree(filmed.sensor_folder)
    for mend in MENDS.values():
        with pytest.raises(MismatchError, match=f"{CHANGED}.* delete .*camera and run: flowsim encode"):
            gym.make(ID, scenes=filmed, planner=Camera(mend), source="copy")
        with pytest.raises(MismatchError, match=CHANGED):
            encode_store(filmed, Camera(mend), CPU)
    assert before == {file: file.read_bytes() for file in before}
    assert open_latents(filmed, Camera(lambda image: image * 255 / 255)).complete


def test_unsigned_latents_are_compared_with_the_files_and_then_signed(filmed):
    unsign(latents := open_latents(filmed, Camera()))
    for planner in (Camera(MENDS["mirrored"]), Camera(read=lambda path: np.load(path)[::-1])):
        with pytest.raises(MismatchError, match=CHANGED):
            check_planner(planner, filmed)
    assert not latents.signature and encode_store(filmed, Camera(), CPU).signature


def test_latents_that_cannot_be_checked_open_and_are_not_signed(filmed):
    unsign(open_latents(filmed, Camera()))
    shutil.rmtree(filmed.sensor_folder)
    assert encode_store(filmed, Camera(MENDS["mirrored"]), CPU).signature is None


@pytest.mark.parametrize("batch", [None, 5])
@pytest.mark.parametrize("signed", [True, False])
def test_a_change_of_a_few_percent_shows_through_the_built_in_sensors_noise(store, tmp_path, batch, signed):
    scenes, mended = rigged_copy(store, tmp_path / "scenes", 1), Parts()
    latents, mended.gain = encode_store(scenes, Parts(), CPU, batch=batch), 1.02 if signed else 1.06
    if not signed:
        unsign(latents)
    assert open_latents(scenes, Parts()).complete
    with pytest.raises(MismatchError, match=CHANGED):
        open_latents(scenes, mended)


@pytest.mark.parametrize(
    ("mended", "complaint"),
    [
        (Camera(MENDS["centred"]), f"{CHANGED} when predictor .* was trained"),
        (Camera(read=lambda path: np.load(path)[::-1]), "was trained on other latents"),
    ],
    ids=["encode", "read_sensors"],
)
def test_a_predictor_is_refused_after_its_store_is_encoded_anew(filmed, tmp_path, monkeypatch, mended, complaint):
    train(filmed, out := tmp_path / "predictor.safetensors", monkeypatch)
    gym.make(ID, scenes=filmed, planner=Camera(), source=out)
    shutil.rmtree(filmed.path / "latents")
    encode_store(filmed, mended, CPU)
    with pytest.raises(MismatchError, match=f"{complaint}.*flowsim train"):
        gym.make(ID, scenes=filmed, planner=mended, source=out)


def test_an_encoder_that_draws_noise_or_refuses_made_up_input_still_works(filmed):
    def picky(image):
        assert image[..., ::4].equal(image[..., 1::4])
        return image

    for prepare in (lambda image: image + 0.2 * torch.randn_like(image), picky):
        shutil.rmtree(filmed.path / "latents")
        encode_store(filmed, Camera(prepare), CPU)
        assert open_latents(filmed, Camera(prepare)).complete


def needs_a_gpu(image):
    raise RuntimeError("Not implemented on the CPU")


def out_of_memory(image):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("at_hand", [True, False], ids=["with the files", "without them"])
def test_an_encoder_that_cannot_run_here_is_not_taken_for_a_changed_one(filmed, at_hand):
    latents = open_latents(filmed, Camera())
    if not at_hand:
        shutil.rmtree(filmed.sensor_folder)
    assert open_latents(filmed, Camera(out_of_memory)).complete
    with pytest.raises(MismatchError, match=f"{CHANGED}.* raises RuntimeError"):  # since it did run on a CPU
        open_latents(filmed, Camera(needs_a_gpu))
    header = json.loads((latents.folder / "latents.json").read_text())
    kept = {key: header[key] for key in ("planner", "store", "parent_gap")}
    signed_on_a_gpu = dump_header("latents", 2, **kept, signature=latents.signature | {"device": "cuda"})
    (latents.folder / "latents.json").write_text(signed_on_a_gpu)
    assert open_latents(filmed, Camera(needs_a_gpu)).complete
    with pytest.raises(MismatchError, match=CHANGED):
        open_latents(filmed, Camera(MENDS["mirrored"]))


def test_unsigned_latents_train_a_predictor_where_their_encoder_cannot_run(filmed, tmp_path, monkeypatch):
    unsign(open_latents(filmed, Camera()))
    monkeypatch.setattr(Camera, "encode", lambda _, sensors: needs_a_gpu(sensors))
    assert train(filmed, tmp_path / "out", monkeypatch)["encoded_frames"] == 66


def test_a_damaged_sensor_file_does_not_stop_the_use_of_stored_latents(filmed):
    Path(filmed.sensor_folder, "0.npy").write_text("not an array")
    assert open_latents(filmed, Camera()).complete
    with pytest.raises(MismatchError, match=CHANGED):
        open_latents(filmed, Camera(MENDS["mirrored"]))


def test_a_recurrent_encoder_may_change_its_previous_latent_in_place():
    planner, previous = Tracker(), torch.ones(1, *Tracker.latent_shape)
    encoder_inputs(planner, [{"image": torch.ones(1)}], previous, CPU)["previous"].zero_()
    assert previous.all()


@pytest.mark.parametrize("kind", ["tokens", "views"])
def test_decode_may_view_a_latent_that_was_encoded_or_predicted_in_another_order(store, tmp_path, kind):
    class Viewing(Parts):
        def encode(self, sensors):
            return super().encode(sensors).mT.contiguous().mT

        def decode(self, latent, *others):
            return super().decode(latent.view(len(latent), -1).view_as(latent), *others)

    planner = Viewing(kind)
    check_planner(planner, rigged_copy(store, tmp_path / "scenes", 1))
    assert planner.latent_spec.from_image(torch.zeros(2, *planner.latent_spec.image_shape)).is_contiguous()


def test_the_checker_asks_a_recurrent_encoder_for_its_sensors(store):
    planner = Parts("tokens")
    planner.reads_previous_latent = True
    with pytest.raises(InputError, match="previous latent, which needs `sensors`"):
        check_planner(planner, store)


def test_frames_between_the_ticks_are_encoded_trained_on_and_deleted_with_the_others(filmed, tmp_path, monkeypatch):
    times_s, files = np.arange(31) / 10, {"front": [f"{frame}.npy" for frame in range(31)]}
    scene = make_scene("fast", np.outer(times_s, [8, 0, 0]), None, None, times_s=times_s, sensor_files=files)
    fast = save_scenes(tmp_path / "fast", [scene], split="train", sensor_folder=filmed.sensor_folder)
    latents = encode_store(fast, Camera(), CPU)
    assert latents.encoded[0].sum() == 7 and train(fast, tmp_path / "out", monkeypatch)["encoded_frames"] == 31
    shutil.rmtree(latents.folder)
    assert encode_store(fast, Camera(MENDS["mirrored"]), CPU).complete


def test_sketches_are_as_far_apart_as_their_latents():
    generator = torch.Generator().manual_seed(0)
    for share in (0.003, 0.03, 0.3, 3):
        latent, change = torch.randn(2, 1, 16, 6, generator=generator)
        apart = distance(sketch(Camera(), latent + share * change), sketch(Camera(), latent))
        assert apart == pytest.approx(float((share * change).square().mean().sqrt() / latent.std()), rel=0.3)
