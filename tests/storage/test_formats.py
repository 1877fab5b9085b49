import json
import tarfile

import gymnasium as gym
import pytest
from support.kept_formats import FOLDER, NEWEST, read

from flowsim_gym.errors import InputError
from flowsim_gym.files import dump_header, parse_header


@pytest.mark.parametrize("archive", sorted(FOLDER.glob("*.tar.xz")), ids=lambda path: path.name)
def test_what_an_earlier_release_stored_still_reads_the_same(archive, tmp_path):
    with tarfile.open(archive) as packed:
        packed.extractall(tmp_path, filter="data")
    found = read(tmp_path)
    for key, expected in json.loads((tmp_path / "expected.json").read_text()).items():
        assert found[key] == (expected if isinstance(expected, str) else pytest.approx(expected, 1e-3, 1e-3)), key
    for source in tmp_path.glob("*.predictor"):
        models = {"planner": tmp_path / "compact-sparse.planner", "source": source}
        env = gym.make("FlowSim-NavSim-v0", scenes=tmp_path / "edited", horizon_s=1, **models)
        assert env.step(env.unwrapped.plan(env.reset(seed=0)[0]))[0] in env.observation_space


def test_the_present_versions_have_an_archive():
    assert NEWEST.exists(), (
        "A format's version was raised. Run `python -m support.kept_formats` in tests/, and commit the archive."
    )


def test_a_newer_version_asks_for_an_upgrade_and_an_older_one_is_read():
    assert parse_header(dump_header("store", 1, split="val"), "store", 2, "file")["split"] == "val"
    with pytest.raises(InputError, match=r"version 3; this release reads 2. Upgrade"):
        parse_header('{"format": "flowsim-store", "version": 3, "checksum": "of a new kind"}', "store", 2, "file")
