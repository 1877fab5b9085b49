"""From what the rules found to NAVSIM's totals."""

import math

from flowsim_gym.sim.kernels import scalar
from flowsim_gym.sim.rows import Row, Table
from flowsim_gym.sim.scoring import rules as r

V1, V2 = range(2)
LEAST_PROGRESS_M = 5.0  # where nobody gets farther than this, progress is not compared


@scalar
def multiplier(found: Row[r.Finding], version: int) -> float:
    return found[r.DAC] * (found[r.V1_NC] if version == V1 else found[r.V2_NC] * found[r.V2_DDC] * found[r.V2_TLC])


@scalar
def earned_m(found: Row[r.Finding], version: int) -> float:
    return found[r.GAINED_M] * multiplier(found, version)


@scalar
def progress_score(found: Row[r.Finding], version: int, reference_m: float) -> float:
    """Return the score for ego progress (EP), given the progress that the reference earned."""
    best_m = max(earned_m(found, version), reference_m)
    if version == V1:
        return earned_m(found, V1) / best_m if best_m > LEAST_PROGRESS_M else 1.0 * (multiplier(found, V1) > 0)
    return min(found[r.GAINED_M] / best_m, 1.0) if best_m > LEAST_PROGRESS_M else 1.0


@scalar
def total(found: Row[r.Finding], version: int, progress: float, extended_comfort: float) -> float:
    """Return PDMS or EPDMS. Extended comfort has no weight where it is NaN."""
    if version == V1:
        return multiplier(found, V1) * (5 * (progress + found[r.V1_TTC]) + 2 * found[r.V1_COMFORT]) / 12
    weighted = 5 * (progress + found[r.V2_TTC]) + 2 * (found[r.V2_LK] + found[r.V2_HC])
    mean = weighted / 14 if math.isnan(extended_comfort) else (weighted + 2 * extended_comfort) / 16
    return multiplier(found, V2) * mean


@scalar
def best_proposal(findings: Table[r.Finding], version: int) -> int:
    """Return the proposal that PDM-Closed would choose, which is the first with the highest total."""
    farthest_m = 0.0
    for proposal in range(len(findings)):
        farthest_m = max(farthest_m, earned_m(findings[proposal], version))
    best, best_total = 0, -1.0
    for proposal in range(len(findings)):
        found = findings[proposal]
        score = total(found, version, progress_score(found, version, farthest_m), math.nan)
        if score > best_total:
            best, best_total = proposal, score
    return best
