"""Run the GPU tests and the headline benchmarks within a time limit, and write the results to one JSON file.

python tools/gpu_report.py [OUT]

Each case runs in a process of its own, so the report goes on past one that fails, crashes or hangs. This script needs
only Typer and the clone. docs/performance.md describes the cases and the file.
"""

import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from xml.etree import ElementTree

from typer import Argument, BadParameter, Exit, Option, Typer

ROOT = Path(__file__).resolve().parent.parent
GRACE_S = 3.0  # how long an interrupted case has to say where it was, before it is killed
RESERVE = 0.04  # the share of the time limit that is kept for stopping the last case and deleting its files
TAIL_CHARACTERS = 4000

# The package is not imported, so that the report is written even where that fails.
app = Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})


def read_printed_json(folder: Path) -> Any:
    """Return what a case printed. Numbers that JSON does not allow, such as NaN, become null."""
    return json.loads((folder / "stdout").read_text("utf-8"), parse_constant=lambda _: None)


def read_test_outcomes(folder: Path) -> dict[str, list[str]]:
    """Return the names of the tests under each outcome, from the JUnit file that pytest wrote."""
    outcomes: dict[str, list[str]] = {"passed": [], "failed": [], "skipped": []}
    for test in ElementTree.parse(folder / "tests.xml").iterfind(".//testcase[@name]"):
        tags = {child.tag for child in test}
        outcome = "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        outcomes[outcome].append(f"{test.get('classname')}::{test.get('name')}")
    return outcomes


class Case(NamedTuple):
    name: str
    weight: float  # its share of the time that is left, relative to the cases after it
    arguments: Sequence[str]  # for Python, which runs in an empty folder
    read_result: Callable[[Path], Any] = read_printed_json


def headline_cases(device: str, small: bool, stores: Path) -> list[Case]:
    """List the cases. Those that come first also compile the kernels and encode the scenes, so they get more time."""
    few = str(stores / "few")
    store, envs, seconds = (few, "4", "0.2") if small else ("builtin:train", "4096", "5")

    def bench(*options: str) -> list[str]:
        return ["-m", "flowsim_gym", "bench", *options, "--seconds", seconds, "--device", device, "--json"]

    # Only these files are collected, since others import optional packages that a GPU image may lack.
    tests = [str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text("utf-8")]
    pytest = ["-m", "pytest", "-m", "gpu", "-v", "--tb=short", "--continue-on-collection-errors"]
    tensors = "--only", "tensors", "--envs", envs
    sparse, dense = (store, "--planner", "full-sparse"), (few, "--planner", "full-dense")
    return [
        Case("few-scenes", 80, ["-m", "flowsim_gym", "generate", few, "--scenes", "2" if small else "8", "--json"]),
        *([Case("encode", 40, ["-m", "flowsim_gym", "encode", few, "--device", device, "--json"])] if small else []),
        Case("tests", 180, [*pytest, "--junitxml=tests.xml", *tests], read_test_outcomes),
        Case("compact-tensors", 100, bench(store, "--pool-mb", "90", *tensors)),
        Case("sparse-tensors", 40, bench(*sparse, "--pool-mb", "500", *tensors)),
        Case("sparse-tensors-in-pool", 40, bench(*sparse, "--pool-mb", "4000", *tensors)),
        Case("sparse-ppo", 40, bench(*sparse, "--pool-mb", "500", "--only", "ppo", "--envs", envs)),
        Case("sparse-single", 35, bench(*sparse, "--pool-mb", "500", "--only", "single")),
        Case("score", 35, bench(store, "--only", "score")),
        Case("launches", 25, bench(store, "--only", "launches", "--envs", envs)),
        Case("dense-single", 45, bench(*dense, "--only", "single")),
        Case(
            "dense-tensors",
            50,
            bench(*dense, "--pool-mb", "12000", "--only", "tensors", "--envs", "2" if small else "64"),
        ),
    ]


def run_cases(cases: Sequence[Case], out: Path, limit_s: float) -> dict[str, Any]:
    """Run each case in turn, and rewrite `out` after each. The time that a case does not use goes to the later ones."""
    start = time.monotonic()
    rows: list[dict[str, Any]] = [{"case": case.name, "status": "not run"} for case in cases]
    report = describe_machine() | {"limit_s": limit_s, "elapsed_s": 0.0, "cases": rows}
    save(report, out)
    for index, case in enumerate(cases):
        left_s = (1 - RESERVE) * limit_s - (time.monotonic() - start)
        if left_s <= 0:
            break
        rows[index] = run_case(case, left_s * case.weight / sum(later.weight for later in cases[index:]))
        report["elapsed_s"] = round(time.monotonic() - start, 1)
        save(report, out)
        print(f"{case.name}: {rows[index]['status']} after {rows[index]['elapsed_s']} s", flush=True)
    return report


def run_case(case: Case, budget_s: float) -> dict[str, Any]:
    """Run one case. Its temporary files, which can take gigabytes, are deleted even if it is killed."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="flowsim-case-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        code = run_python(case.arguments, folder, budget_s)
        status = "timed out" if code is None else "crashed" if code < 0 else "failed" if code else "ok"
        row: dict[str, Any] = {"case": case.name, "status": status, "exit_code": code, "result": None}
        try:
            row["result"] = case.read_result(folder)
        except (OSError, ValueError, ElementTree.ParseError):
            row["status"] = "failed" if status == "ok" else status
        if row["status"] != "ok":
            for stream in ("stdout", "stderr"):
                row[stream] = (folder / stream).read_text("utf-8", "replace")[-TAIL_CHARACTERS:]
        elif case.read_result is read_test_outcomes and not row["result"]["passed"]:
            row["status"] = "skipped"
    times = {"budget_s": round(budget_s, 1), "elapsed_s": round(time.monotonic() - start, 1)}
    return row | times | {"arguments": list(case.arguments)}


def run_python(arguments: Sequence[str], folder: Path, budget_s: float) -> int | None:
    """Return the exit code, or None if the time ran out. Whatever the process started ends with it."""
    environment = {"NUMBA_CACHE_DIR": str(ROOT / ".pytest_cache/kernels")} | dict(os.environ)  # the tests' own kernels
    environment |= {"TMPDIR": str(folder), "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    with (folder / "stdout").open("wb") as stdout, (folder / "stderr").open("wb") as stderr:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            process_group=0,
        )
    try:
        return process.wait(budget_s)
    except subprocess.TimeoutExpired:
        return None
    finally:
        for stop in (signal.SIGINT, signal.SIGKILL):  # a process that is stuck in the driver may survive both
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, stop)
                process.wait(GRACE_S)


def describe_machine() -> dict[str, Any]:
    """Describe the code, the hardware and the installed packages, without importing any of them."""
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit": output_of("git", "describe", "--always", "--dirty"),
        "gpus": output_of("nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"),
        "cpus": os.cpu_count(),
        "python": platform.python_version(),
        "packages": {package.name: package.version for package in reversed(list(metadata.distributions()))},
    }


def output_of(program: str, *arguments: str) -> str | None:
    """Return what a program prints, or None if it is absent, fails or hangs."""
    with suppress(subprocess.SubprocessError):
        if shutil.which(program):
            done = subprocess.run([program, *arguments], cwd=ROOT, capture_output=True, timeout=10, check=True)
            return done.stdout.decode().strip()
    return None


def save(report: dict[str, Any], out: Path) -> None:
    """Replace the file in one step, so that it is whole whenever the report is stopped."""
    partial = out.with_name(f".{out.name}.partial")
    partial.write_text(json.dumps(report, indent=2) + "\n", "utf-8")
    partial.replace(out)


@app.command(help=__doc__)
def main(
    out: Annotated[Path | None, Argument(metavar="OUT", help="By default runs/gpu-report-TIME.json.")] = None,
    minutes: Annotated[float, Option(help="The limit for the whole report.")] = 9.0,
    only: Annotated[list[str] | None, Option(help="A case to run; repeat for more.")] = None,
    device: Annotated[str, Option(help="Where the benchmarks run.")] = "cuda",
    small: Annotated[bool, Option("--small", help="Use tiny sizes, which show only that the cases run.")] = False,
) -> None:
    out = out or ROOT / f"runs/gpu-report-{datetime.now():%Y%m%d-%H%M%S}.json"
    if not 0 < minutes <= 1440:
        raise BadParameter(f"--minutes must be over 0 and at most 1440, not {minutes}.")
    if os.path.lexists(out):
        raise BadParameter(f"{out} already exists. Choose another path, or delete it first.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the running case is stopped too
    with tempfile.TemporaryDirectory(prefix="flowsim-stores-") as stores:
        cases = headline_cases(device, small, Path(stores))
        names = [case.name for case in cases]
        if unknown := set(only or ()) - set(names):
            raise BadParameter(f"There is no case {min(unknown)!r}. Choose from {', '.join(names)}.")
        wanted = {*(only or names), "few-scenes", "encode"}  # other cases read the store that these two make
        out.parent.mkdir(parents=True, exist_ok=True)
        print(f"Writing {out}", flush=True)
        report = run_cases([case for case in cases if case.name in wanted], out, 60 * minutes)
    raise Exit(int(any(row["status"] not in ("ok", "skipped") for row in report["cases"])))


if __name__ == "__main__":
    app()
