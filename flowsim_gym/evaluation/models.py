"""What every report says about its models: which of its scenes trained them, and how its predictors validated."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from flowsim_gym.env.adversary_slots import AdversarySlots
from flowsim_gym.env.engine import Engine
from flowsim_gym.latent.predictor import CopyAnchor, Predictor
from flowsim_gym.latent.sources import Predicted, Source
from flowsim_gym.latent.validation import MEASURES, PREFIXES, copying_warning, has_baselines
from flowsim_gym.storage.store import Store
from flowsim_gym.weights.training_logs import UNRECORDED, scenes_among

type Model = tuple[str, Any]  # "planner", "predictor" or "adversary", and the model itself


def models_of(engine: Engine) -> list[Model]:
    """Return the planner of an engine, and its predictor and its adversary if it has them."""
    policies = [actor.policy for actor in engine.actors if isinstance(actor, AdversarySlots)]
    adversaries = [("adversary", policy) for policy in policies if policy is not None]
    return [("planner", engine.planner), *predictors_of([engine.source]), *adversaries]


def predictors_of(sources: Iterable[Source]) -> list[Model]:
    """Return the predictors of these sources, leaving out the baselines, which learn nothing."""
    predictors = [source.predictor for source in sources if isinstance(source, Predicted)]
    return [("predictor", predictor) for predictor in predictors if not isinstance(predictor, CopyAnchor)]


def describe_models(models: Iterable[Model], store: Store, scenes: np.ndarray | None = None) -> dict[str, Any]:
    """Return a report's entries on its models. `scenes` numbers those that it used, which by default are all."""
    scenes = np.arange(len(store)) if scenes is None else np.unique(scenes)
    named = {(role, getattr(model, "name", "custom")): model for role, model in models}
    rows = [{"role": role, "model": name} | _overlap(model, store, scenes) for (role, name), model in named.items()]
    predictors = [model for (role, _), model in named.items() if role == "predictor"]
    seen = [row for row in rows if row["training_scenes"]]
    warnings = [
        f"{row['training_scenes']:,} of these {len(scenes):,} scenes trained the {row['role']} {row['model']}."
        for row in seen
    ]
    warnings += ["Expect worse results on new scenes, and measure on another store for that."] * bool(seen)
    warnings += filter(
        None, (copying_warning(f"Predictor {predictor.name}", predictor.validation) for predictor in predictors)
    )
    entries = {
        "trained_on_these_scenes": ", ".join(row["model"] for row in seen),
        "warning": "\n".join(warnings),
        "training_overlap": rows,
        "predictor_validation": [_validation(predictor) for predictor in predictors],
    }
    return {key: value for key, value in entries.items() if value}


def _overlap(model: Any, store: Store, scenes: np.ndarray) -> dict[str, Any]:
    """Count the scenes that trained a model. The count is None if nothing is known of that."""
    if (logs := getattr(model, "training_logs", None)) is not None:
        seen, record = scenes_among(store, logs), "partial" if UNRECORDED in logs else "complete"
    else:  # a predictor's file of version 1 names only its store
        identity = getattr(model, "trained_on", None)
        seen = np.array([identity in (store.identity, member.identity) for member in store.members])[store.member_of]
        record = "its store only" if seen.any() else "none"
    count = None if record == "none" else int(seen[scenes].sum())
    return {"training_scenes": count, "scenes": len(scenes), "record_of_logs": record}


def _validation(predictor: Predictor) -> dict[str, Any]:
    figures = predictor.validation
    if has_baselines(figures):
        verdict = f"{'worse' if copying_warning(predictor.name, figures) else 'no worse'} than copying"
    else:
        verdict = f"{'not compared with copying' if figures else 'not validated'}; run flowsim agreement"
    errors = {prefix + measure: figures.get(prefix + measure) for measure in MEASURES for prefix in PREFIXES}
    return {"predictor": predictor.name, "verdict": verdict} | errors
