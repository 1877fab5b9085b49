import json
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import typer
from support.paths import ROOT

from flowsim_gym.bench.run import CASES
from flowsim_gym.bench.studies import STUDIES
from flowsim_gym.cli.main import app

SCRIPT = ROOT / "tools/gpu_report.py"
report = SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def case(name, code, weight=1):
    return report.Case(name, weight, ["-c", code])


def has_ended(pid):
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE or not psutil.wait_procs([process], timeout=3)[1]
    except psutil.NoSuchProcess:
        return True


def test_it_goes_on_past_cases_that_fail_crash_or_print_no_result(tmp_path):
    out = tmp_path / "report.json"
    cases = [
        case("raises", "raise RuntimeError('out of memory')"),
        case("crashes", "import os; os.kill(os.getpid(), 9)"),
        case("babbles", r"import sys; sys.stdout.buffer.write(b'no \xff JSON')"),
        case("nan", """print('{"rate": NaN}')"""),
        case("looks", f"print(open({str(out)!r}).read())"),
    ]
    report.run_cases(cases, out, 300)
    raises, crashes, babbles, nan, looks = json.loads(out.read_text(), parse_constant=pytest.fail)["cases"]
    assert (raises["status"], raises["exit_code"]) == ("failed", 1) and "out of memory" in raises["stderr"]
    assert (crashes["status"], crashes["exit_code"]) == ("crashed", -9)
    assert babbles["status"] == "failed" and babbles["stdout"].endswith("JSON")
    assert nan["result"] == {"rate": None}
    assert [row["status"] for row in looks["result"]["cases"]] == ["failed", "crashed", "failed", "ok", "not run"]
    assert raises["budget_s"] <= 300 / 5 and 300 / 2 < looks["budget_s"] < 300  # unused time is passed on


def test_a_hanging_case_is_killed_with_its_children_and_its_files(tmp_path, monkeypatch):
    monkeypatch.setitem(report.run_python.__globals__, "GRACE_S", 0.2)
    hang = "import os, signal, tempfile, time; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    hang += "os.write(1, f'{os.getpid()} {tempfile.mkdtemp()} {child}'.encode() if (child := os.fork()) else b''); "
    cases = [case("hangs", hang + "time.sleep(600)"), case("after", "print(7)", weight=49)]
    hangs, after = report.run_cases(cases, tmp_path / "report.json", 100)["cases"]
    parent, folder, child = hangs["stdout"].split()
    assert hangs["status"] == "timed out" and after["result"] == 7
    assert has_ended(int(parent)) and has_ended(int(child)) and not Path(folder).exists()


def test_no_case_starts_after_the_time_limit(tmp_path):
    written = report.run_cases([case("late", "print(1)")], tmp_path / "report.json", 1e-9)
    assert written["cases"] == [{"case": "late", "status": "not run"}]


def test_it_names_each_tests_outcome_and_does_not_call_skipped_tests_ok(tmp_path):
    file = tmp_path / "test_some.py"
    file.write_text("import pytest\ndef test_a(): pass\ndef test_b(): assert 0\ndef test_c(): pytest.skip()\n")
    every, skipped = (
        report.run_case(
            report.Case("tests", 1, ["-m", "pytest", "--junitxml=tests.xml", chosen], report.read_test_outcomes), 100
        )
        for chosen in (str(file), f"{file}::test_c")
    )
    names = {outcome: [name.split("::")[1] for name in tests] for outcome, tests in every["result"].items()}
    assert names == {"passed": ["test_a"], "failed": ["test_b"], "skipped": ["test_c"]}
    assert (every["status"], skipped["status"]) == ("failed", "skipped")


@pytest.mark.parametrize("small", [False, True])
def test_the_cases_use_commands_and_options_that_exist(small, tmp_path):
    commands = typer.main.get_command(app).commands
    cases = report.headline_cases("cuda", small, tmp_path)
    for name, *options in (each.arguments[2:] for each in cases if each.arguments[1] == "flowsim_gym"):
        assert set(commands[name].make_context(name, options).params.get("only") or ()) <= {*CASES, *STUDIES}
    assert str(ROOT / "tests/sim/test_cuda.py") in {each.name: each for each in cases}["tests"].arguments


def test_it_writes_a_report_where_only_typer_can_be_imported_and_never_replaces_one(tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -S "$@"\n')
    python.chmod(0o755)
    code = f"import runpy, sys; sys.executable = {str(python)!r}; "  # so the cases have no package at all
    code += "sys.modules.update(dict.fromkeys(['flowsim_gym', 'gymnasium', 'numpy', 'torch'])); "
    code += f"runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
    command = [sys.executable, "-c", code, out := tmp_path / "new/report.json", "--only", "score"]
    assert subprocess.run(command).returncode == 1
    score = json.loads(before := out.read_text())["cases"][-1]
    assert (score["case"], score["status"]) == ("score", "failed") and "No module named" in score["stderr"]
    assert "already exists" in subprocess.run(command, capture_output=True, text=True).stderr
    assert out.read_text() == before
