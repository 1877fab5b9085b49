"""The types that pandas gives a table change nothing in the scene that is made of it."""

import numpy as np
import pandas as pd
import pytest
from support.own_logs import CITY, boxes, ego

from flowsim_gym import make_scene
from flowsim_gym.errors import InputError
from flowsim_gym.storage.shard import pack_scenes

POSES = pd.DataFrame(ego(), columns=["x", "y", "heading"])
TIMES_S = np.arange(20) * 0.4


def packed(poses=POSES, table=None, **options):
    return pack_scenes([make_scene("a", poses, table, CITY, **options)])


def test_na_in_a_nullable_column_is_unknown_as_nan_is():
    z = [np.nan, *[0.75] * 19]
    tables = POSES.assign(z=z), pd.DataFrame(boxes()).assign(z=z, height=z)
    nullable = [table.convert_dtypes() for table in tables]
    assert nullable[0].z[0] is pd.NA and packed(*nullable) == packed(*tables)


def test_times_with_a_zone_are_read_across_a_change_of_the_clocks():
    stamps = pd.Timestamp("2026-03-29 00:59:57Z") + pd.to_timedelta(TIMES_S, "s")
    stamps, expected = stamps.tz_convert("Europe/Berlin"), packed(times_s=TIMES_S)
    assert packed(POSES.assign(t=stamps)) == packed(times_s=stamps) == expected
    assert packed(times_s=list(stamps.to_pydatetime())) == expected
    with pytest.raises(InputError, match="times must be finite"):
        packed(POSES.assign(t=stamps.where(TIMES_S != 2)))


@pytest.mark.parametrize("table", [pd.DataFrame, lambda columns: pd.DataFrame(columns).convert_dtypes()])
def test_sensor_files_and_lights_may_be_tables(table):
    given = {"sensor_files": {"front": [None, *(f"{n}.jpg" for n in range(19))]}, "lights": {1: ["red"] * 20}}
    assert packed(**{key: table(value) for key, value in given.items()}) == packed(**given)


@pytest.mark.parametrize("key", ["sensor_files", "lights", "rig"])
def test_one_column_in_place_of_a_table_is_refused(key):
    with pytest.raises(InputError, match=f"{key} must be a dict"):
        packed(**{key: pd.Series(["red"] * 20)})
