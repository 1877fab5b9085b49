import ast
import re
import runpy
import shlex
import tomllib

import pytest
import typer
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


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_example_runs(path, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_docs_code_runs(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    if "builtin:test" not in (code := "\n".join(blocks(page, "python"))):  # then it trains, and a few scenes will do
        monkeypatch.setenv("FLOWSIM_CACHE", str(tmp_path))
        monkeypatch.setitem(BUILTIN, "builtin:train", (0, 8))
    exec(code, {})


def test_the_docs_code_that_needs_a_data_set_parses():
    assert all(ast.parse(code).body for page in PAGES for code in blocks(page, "py"))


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
    packages = re.findall(r"^\| `(\w+)` \|", text("docs/architecture.md"), re.MULTILINE)
    layers = tomllib.loads(text("pyproject.toml"))["tool"]["importlinter"]["contracts"][0]["layers"]
    assert packages == [name for name in reversed(layers) if (ROOT / "flowsim_gym" / name).is_dir()]
