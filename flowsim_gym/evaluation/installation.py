"""Checks an installation. Each check imports what it needs, so that a broken package is reported like any fault."""

import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import Requirement

from flowsim_gym.errors import FlowSimError
from flowsim_gym.files import NUSCENES_DEVKIT, PACKAGE, cache_folder
from flowsim_gym.progress import progress

DISTRIBUTION = "flowsim-gym"
OK, NOTE, FAULT = "ok", "note", "fault"
# What to import of a package, where that is not its name.
MODULES = {
    "numba-cuda": "numba.cuda",
    "nuscenes-devkit": "nuscenes",
    "opencv-python-headless": "cv2",
    "pillow": "PIL",
    "pygame-ce": "pygame",
    "pyyaml": "yaml",
    "scikit-learn": "sklearn",
    "tensorboard": "tensorboard.summary.writer.record_writer",
}
# Packages that belong to an extra, but whose own pins pip cannot meet. The extra holds what they import.
WITHOUT_DEPENDENCIES = {"nuscenes": NUSCENES_DEVKIT}
CACHE_MB = 1000  # the built-in stores, with the latents of both shipped planners
KERNEL_TOLERANCE = 1e-9
NETWORK_TOLERANCE_M = {"cpu": 1e-3, "cuda": 0.1}  # a GPU's convolutions round to 10 bits by default
REINSTALL = "Run in a clone: pip install --force-reinstall --no-deps ."


class Finding(NamedTuple):
    status: str
    found: str
    fix: str | None = None


def check_installation(device: str | None = None) -> dict[str, Any]:
    """Return a row for each check. A fault stops something from working; a note is about something optional."""
    packages = "Put the packages above right. If none is at fault, reinstall"
    checks: dict[str, tuple[Callable[[], Finding], str]] = {
        "version": (_version, REINSTALL),
        "packages": (_core, REINSTALL),
        **{f"{extra} extra": (partial(_extra, extra), REINSTALL) for extra in _extras()},
        "official navsim": (_navsim, "Run: pip uninstall navsim"),
        "weights": (_weights, REINSTALL),
        "cache": (_cache, "Set FLOWSIM_CACHE to a writable folder."),
        "video": (_video, "Reinstall imageio-ffmpeg, or set IMAGEIO_FFMPEG_EXE to an ffmpeg that has libx264."),
        "gpu": (_gpu, f"{packages} torch and numba-cuda."),
        "kernels": (partial(_kernels, device), f"{packages} numba, and delete the cache folder."),
        "network": (partial(_network, device), f"{packages} torch."),
    }
    rows = [
        {"check": name} | _attempt(check, fix)._asdict()
        for name, (check, fix) in progress("Checking", "check", checks.items())
    ]
    return {"faults": sum(row["status"] == FAULT for row in rows), "checks": rows}


def _attempt(check: Callable[[], Finding], fix: str) -> Finding:
    try:
        with redirect_stdout(sys.stderr):  # pygame greets whoever imports it
            finding = check()
    except FlowSimError as error:  # which names its own cure
        return Finding(FAULT, str(error))
    except Exception as error:
        finding = Finding(FAULT, _brief(error))
    return finding._replace(fix=finding.fix or fix) if finding.status == FAULT else finding


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


def _version() -> Finding:
    return Finding(OK, f"{metadata.version(DISTRIBUTION)} in {PACKAGE}, on Python {platform.python_version()}")


def _extras() -> list[str]:
    """Return the names of the extras that are meant for users."""
    extras = metadata.metadata(DISTRIBUTION).get_all("Provides-Extra", []) if _installed(DISTRIBUTION) else []
    return [extra for extra in extras if extra != "dev"]


def _requirements(extra: str | None) -> list[Requirement]:
    every = map(Requirement, metadata.requires(DISTRIBUTION) or [])
    return [each for each in every if (each.marker.evaluate({"extra": extra or ""}) if each.marker else not extra)]


def _installed(name: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=name)), None)


def _core() -> Finding:
    return _packages(_requirements(None), "pip install .", unsupported=FAULT)


def _extra(extra: str) -> Finding:
    needed, command = _requirements(extra), f'pip install ".[{extra}]"'
    if apart := WITHOUT_DEPENDENCIES.get(extra):
        needed.append(Requirement(apart))
        command += f" && pip install --no-deps {apart}"
    if missing := [each.name for each in needed if not _installed(each.name)]:
        return Finding(NOTE, f"lacks {', '.join(missing)}", f"If you need it, run in a clone: {command}")
    return _packages(needed, command, unsupported=NOTE)


def _packages(needed: list[Requirement], command: str, unsupported: str) -> Finding:
    """Check that packages import. One that does, but whose version we do not ask for, has status `unsupported`."""
    versions = {each.name: _installed(each.name) for each in needed}
    wrong = [
        f"{each.name} is {version or 'missing'}, and should be {each.specifier}"
        for each in needed
        if not (version := versions[each.name]) or not each.specifier.contains(version, prereleases=True)
    ]
    broken = {}
    for name in filter(versions.get, versions):
        try:
            import_module(MODULES.get(name, name.replace("-", "_")))
        except Exception as error:
            broken[name] = f"{name} {versions[name]} does not import ({_brief(error)})"
    found = "; ".join([*wrong, *broken.values()])
    if wrong:
        status = FAULT if broken else unsupported
        return Finding(status, found, f"{'Run' if status == FAULT else 'If it fails, run'} in a clone: {command}")
    if broken:
        return Finding(FAULT, found, f"Install a release that suits your numpy and torch, of: {', '.join(broken)}")
    return Finding(OK, ", ".join(f"{name} {version}" for name, version in versions.items()))


def _navsim() -> Finding:
    """Look for NAVSIM without importing it, because a package of that name may be a stranger's."""
    if not (spec := find_spec("navsim")):
        return Finding(OK, "absent; only NAVSIM agents other than TransFuser need it")
    folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
    if any((folder / "agents/abstract_agent.py").is_file() for folder in folders):
        return Finding(OK, str(folders[0]))
    return Finding(
        NOTE,
        f"{spec.origin or folders[0]} is not NAVSIM; the package of that name on PyPI is unrelated",
        "Run: pip uninstall navsim. The real one is at github.com/autonomousvision/navsim.",
    )


def _weights() -> Finding:
    from flowsim_gym.latent.checkpoints import SHIPPED_PREDICTORS, load_predictor
    from flowsim_gym.planners.loading import SHIPPED_PLANNERS, TUNED_PLANNER, load_planner

    try:
        planners = [load_planner(name) for name in (*SHIPPED_PLANNERS, TUNED_PLANNER)]
        predictors = [load_predictor(path) for path in SHIPPED_PREDICTORS.values()]
    except FlowSimError as error:
        return Finding(FAULT, str(error), REINSTALL)
    return Finding(OK, f"{len(planners)} planners and {len(predictors)} predictors load")


def _cache() -> Finding:
    free_mb = shutil.disk_usage(folder := cache_folder()).free / 1e6
    found = f"{folder}, with {free_mb:,.0f} MB free"
    if free_mb < CACHE_MB:
        return Finding(NOTE, found, f"It may grow by {CACHE_MB:,} MB. Free some space, or set FLOWSIM_CACHE.")
    return Finding(OK, found)


def _video() -> Finding:
    import imageio_ffmpeg
    import numpy as np

    from flowsim_gym.viz.video import write_video

    with tempfile.TemporaryDirectory() as folder:
        write_video(path := Path(folder, "test.mp4"), [np.zeros((16, 16, 3), np.uint8)] * 2, 2)
        frames = imageio_ffmpeg.count_frames_and_secs(str(path))[0]
    return Finding(OK if frames == 2 else FAULT, f"ffmpeg {imageio_ffmpeg.get_ffmpeg_version()} wrote {frames} frames")


def _gpu() -> Finding:
    import torch

    from flowsim_gym.sim.kernels import choose_device

    if (device := choose_device()).type == "cuda":
        return Finding(OK, f"{torch.cuda.device_count()} × {torch.cuda.get_device_name(device)}")
    if torch.cuda.is_available():
        found = f"torch can use the {torch.cuda.get_device_name()}, but the kernels cannot, so the CPU is used"
        return Finding(NOTE, found, 'Run in a clone: pip install ".[cuda]". It needs a driver for CUDA 13.')
    if not _driver_lists_a_gpu():
        return Finding(OK, "none, so the CPU is used")
    if not torch.version.cuda:
        return Finding(NOTE, "there is one, but this torch is built for CPUs", "Install a CUDA build of torch.")
    fix = f"Update the driver to one for CUDA {torch.version.cuda}, and check that CUDA_VISIBLE_DEVICES names the GPU."
    return Finding(NOTE, "there is one, but torch cannot use it", fix)


def _driver_lists_a_gpu() -> bool:
    program = shutil.which("nvidia-smi")
    return bool(program and subprocess.run([program, "-L"], capture_output=True, timeout=30).stdout.startswith(b"GPU"))


def _kernels(device: str | None) -> Finding:
    from flowsim_gym.evaluation.self_test import kernel_error
    from flowsim_gym.sim.kernels import choose_device

    error = kernel_error(chosen := choose_device(device))
    return Finding(OK if error <= KERNEL_TOLERANCE else FAULT, f"on {chosen}, off plain Python by {error:.1g}")


def _network(device: str | None) -> Finding:
    from flowsim_gym.evaluation.self_test import network_error_m
    from flowsim_gym.sim.kernels import choose_device

    error_m = network_error_m(chosen := choose_device(device))
    status = OK if error_m <= NETWORK_TOLERANCE_M[chosen.type] else FAULT
    return Finding(status, f"on {chosen}, plans are off float64 by {error_m:.1g} m")
