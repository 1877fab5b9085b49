import re
import runpy
import shlex
import tomllib
from types import SimpleNamespace

import numpy as np
import pytest
import typer
from support.doc_names import unresolved
from support.paths import ROOT

from flowsim_gym.cli.main import app
from flowsim_gym.world.generator import BUILTIN

PAGES = sorted(path.relative_to(ROOT).as_posix() for pattern in ("*.md", "docs/*.md") for path in ROOT.glob(pattern))
# The camera planner needs real drives and a download, so test_camera_planner.py runs it.
EXAMPLES = sorted(path for path in ROOT.glob("examples/*.py") if path.stem != "camera_planner")
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def text(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page, language):
    return [code for kind, code in FENCE.findall(text(page)) if kind == language]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def example(request, capsys, monkeypatch, tmp_path):
    """Runs the example that the test is named for, and returns its globals, with what it printed as `printed`."""
    monkeypatch.chdir(tmp_path)
    name = request.node.name.removeprefix("test_example_").split("__")[0]
    left = runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    return SimpleNamespace(**left, printed=capsys.readouterr().out)


def test_every_example_has_a_test():
    tested = {name.removeprefix("test_example_").split("__")[0] for name in globals() if "test_example_" in name}
    assert tested == {path.stem for path in EXAMPLES}


def test_example_batched_tensors__ends_many_episodes_and_fails_in_few(example):
    # Each of 64 envs takes 32 steps, and an episode that does not fail has 8 to 16.
    assert 64 * 2 <= example.episodes <= 64 * 4 and example.failures < 0.1 * example.episodes
    assert example.printed == f"{example.failures} failures in {example.episodes} episodes\n"
    assert example.obs["latent"].shape[0] == 64 and example.obs["latent"].isfinite().all()


def test_example_drive_one_episode__reaches_the_horizon(example):
    assert example.truncated and not example.terminated and 10 < example.info["progress_m"] < 8 * 20
    assert f"horizon after {example.info['progress_m']:.1f} m" in example.printed


def test_example_own_planner__passes_its_checks(example):
    results = dict(line.split(": ") for line in example.printed.splitlines())
    assert set(results.values()) <= {"passed", "does not apply"}
    assert results["repeatable"] == results["latent matters"] == "passed"


def test_example_own_sensor__drives_to_the_horizon_without_touching_anyone(example):
    assert example.info["end"] == "horizon" and 2 < example.nearest_m <= example.RANGE_M


def test_example_own_traffic__gives_forks_the_same_future(example):
    assert example.apart < 1e-3 and example.observation["latent"].std() > 0


def test_example_red_light_counterfactual__shows_the_edited_lead_car_leaving(example):
    logged_m, edited_m = np.array(example.logged_m), np.array(example.edited_m)
    assert np.abs(logged_m).max() < 2
    true_m = 0.75 * (np.arange(1, 12) / 2) ** 2
    assert np.median(np.abs(edited_m - true_m)) < 1.5 and edited_m[-3:].min() > 10
    assert example.video.stat().st_size > 10_000


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_docs_code_runs(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    if "builtin:test" not in (code := "\n".join(blocks(page, "python"))):  # then it trains, and a few scenes will do
        monkeypatch.setenv("FLOWSIM_CACHE", str(tmp_path))
        monkeypatch.setitem(BUILTIN, "builtin:train", (0, 8))
    exec(code, {})


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "py")])
def test_the_docs_code_that_cannot_run_here_resolves_its_names(page):
    assert not unresolved("\n".join(blocks(page, "py")), context="\n".join(blocks(page, "python")))


@pytest.mark.parametrize(
    "code",
    [
        "import flowsim_gim",
        "from flowsim_gym import Grids",
        "flowsim_gym.sb3.make_grpo",
        "flowsim_gym.load_planner(Mine(), weight='a')",
        "gym.make('FlowSim-NavSim-v0', scene='a')",
        "flowsim_gym.sb3.make_ppo(None, n_step=4)",
        "print(environment)",
    ],
)
def test_a_wrong_name_would_be_found(code):
    assert unresolved(code)


def test_links_lead_to_files_and_headings():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCE.sub("", text(page))):
            name, _, anchor = link.partition("#")
            target = (ROOT / page).parent / name if name else ROOT / page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page}: {link}")
    assert not broken


def test_documented_commands_parse():
    scripts = {page: "".join(blocks(page, "sh")) for page in PAGES}
    scripts |= {path.name: "\n".join(re.findall(r"^#   (.*)", text(path), re.M)) for path in ROOT.glob("envs/*")}
    commands, lines, wrong = typer.main.get_command(app).commands, 0, []
    for page, script in scripts.items():
        for line in re.findall(r"^(?:[^#\n]*[ /])?flowsim(?:_gym)? (\w[^|>&\n]*)", script.replace("\\\n", ""), re.M):
            name, *arguments = shlex.split(line, comments=True)
            lines += 1
            try:
                commands[name].make_context(name, arguments)
            except Exception as error:
                wrong.append(f"{page}: {line}: {error!r}")
    assert lines > 30 and not wrong


def test_the_architecture_page_lists_the_layers_that_lint_enforces():
    packages = re.findall(r"^\| `([a-z]\w*)` \|", text("docs/architecture.md"), re.MULTILINE)
    layers = tomllib.loads(text("pyproject.toml"))["tool"]["importlinter"]["contracts"][0]["layers"]
    assert packages == [name for name in reversed(layers) if (ROOT / "flowsim_gym" / name).is_dir()]
