"""The `flowsim` command. Commands import what they need when they run, so that `--help` is quick."""

import typer

from flowsim_gym.cli import bench, check, data, driving, training
from flowsim_gym.command_line import new_app, run_app
from flowsim_gym.distributed import check_single_process
from flowsim_gym.progress import running

app = new_app(
    help="""Closed-loop driving on a planner's own latents, predicted instead of rendered.

    Start with `flowsim demo`. A store is a folder of scenes; builtin:train and builtin:test are generated on first use.
    For your own data and planner, run convert, encode, train and then drive. Each command has a --help.
    """,
    no_args_is_help=True,
)


@app.callback()
def _begin(context: typer.Context) -> None:
    command = f"flowsim {context.invoked_subcommand}"
    if context.invoked_subcommand not in ("train", "encode", "drive", "attack"):
        check_single_process(command)
    context.with_resource(running(command))


for command in (
    *(driving.demo, driving.drive, driving.attack, driving.score, driving.agreement),
    *(data.generate, data.convert, check.check, data.encode, training.train, training.imitate, data.export),
    *(check.info, bench.bench),
):
    app.command()(command)  # type: ignore[type-var]


def main() -> None:
    run_app(app)
