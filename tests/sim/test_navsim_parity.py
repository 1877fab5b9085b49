import numpy as np
import pytest
import torch
from support.paths import shared
from support.recorded import Recordings

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.scoring import comfort

pytestmark = pytest.mark.shared

V1 = ["v1_nc", "v1_dac", "v1_ddc", "v1_ttc", "v1_comfort"]
V2 = ["v2_nc", "v2_dac", "v2_ddc", "v2_tlc", "v2_ttc", "v2_lk", "v2_hc"]
NAVSIM_COLUMNS = {c.X: 0, c.Y: 1, c.HEADING: 2, c.SPEED: 3, c.SIDE_SPEED: 4, c.ACCELERATION: 5, c.SIDE_ACCELERATION: 6}


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return Recordings(tmp_path_factory.mktemp("recorded"))


@pytest.mark.parametrize("human_filter", [False, True])
def test_parity_of_every_sub_score(recordings, human_filter):
    ours = recordings.score(reference_progress_m=recordings.reference_m, human_filter=human_filter)
    prefix, rates = "v2_filtered_" if human_filter else "v2_", {}
    official = {name: recordings[name.replace("v2_", prefix)] for name in [*V1, *V2, "v1_ep", "v2_ep"]}
    official |= {"pdms": recordings["v1_pdms"], "epdms": recordings[f"{prefix}score"]}
    for name, expected in official.items():
        differs = np.abs(ours[name] - expected) > (0 if name in V1 + V2 else 1e-3)
        rates[name] = 1 - differs.mean()
        print(f"{name}: {rates[name]:.2%} of {differs.size} cases agree")
        for scene, plan in np.argwhere(differs):
            print(
                f"  {recordings.store.names[scene]} plan {plan}: {ours[name][scene, plan]}, not {expected[scene, plan]}"
            )
    assert min(rates.values()) >= 0.999, rates


def test_parity_of_progress_to_a_centimetre(recordings):
    apart_m = np.abs(recordings.score()["progress_m"] - recordings["progress_raw"])
    print(f"progress: at most {1000 * apart_m.max():.2f} mm apart")
    assert apart_m.max() < 0.01


def test_parity_of_totals_with_our_own_reference(recordings):
    ours = recordings.score()
    apart = np.abs([ours["pdms"] - recordings["v1_pdms"], ours["epdms"] - recordings["v2_filtered_score"]])
    print(f"mean absolute difference: PDMS {apart[0].mean():.4f}, EPDMS {apart[1].mean():.4f}")
    for name, by_scene in zip(recordings.store.names, apart.mean(2).T, strict=True):
        if by_scene.max() > 0.01:
            print(f"  {name}: PDMS {by_scene[0]:.3f}, EPDMS {by_scene[1]:.3f}")
    assert apart.mean((1, 2)).max() < 0.01


def as_trails(states):
    trails = torch.zeros(*states.shape[:-1], c.EGO_COLUMNS, dtype=torch.float64)
    trails[..., list(NAVSIM_COLUMNS)] = torch.from_numpy(states[..., list(NAVSIM_COLUMNS.values())])
    return trails


def test_parity_of_v1_comfort_on_the_tracker_cases():
    cases, signals = np.load(shared("reference/navsim") / "tracker.npz"), np.zeros((5, comfort.MOST_STATES))
    ours = [
        comfort.comfortable_v1(t, comfort.comfort_filters(), signals)
        for t in as_trails(cases["simulated_states"][::4]).numpy()
    ]
    assert ours == cases["v1_comfort_checks"][::4].all(1).tolist()
