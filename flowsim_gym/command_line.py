"""What the `flowsim` command and the programs in agents/ share: their parser's style, and how they report errors."""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import MISSING, Field, fields
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, get_args, get_origin

import gymnasium
from typer import Argument, Option, Typer
from typer.core import TyperCommand, TyperOption

from flowsim_gym.errors import FlowSimError

type Command = Callable[..., None]


class _StrictCommand(TyperCommand):
    """A command that refuses a second value for an option that takes one. Typer would silently keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, in_order = self.make_parser(ctx).parse_args(list(args))
        for option, times in Counter(in_order).items():
            if (
                times > 1
                and isinstance(option, TyperOption)
                and not (option.multiple or option.is_flag or option.count)
            ):
                ctx.fail(f"{option.opts[0]} takes one value, but was given {times} times. Give it once.")
        return super().parse_args(ctx, args)


class _App(Typer):
    def command(self, *arguments: Any, **keywords: Any) -> Any:
        keywords.setdefault("cls", _StrictCommand)
        return super().command(*arguments, **keywords)


def new_app(**keywords: Any) -> Typer:
    return _App(
        context_settings={"max_content_width": 110, "help_option_names": ["-h", "--help"]},
        add_completion=False,
        rich_markup_mode=None,  # its tables cut long option names short
        pretty_exceptions_enable=False,
        **keywords,
    )


def run_app(app: Typer) -> None:
    """Run the command line and exit. An error that the user can put right gets no traceback."""
    try:
        app()
    except (FlowSimError, OSError, gymnasium.error.Error) as error:
        sys.exit(f"Error: {error}")


def options_from(settings: Any, positional: str | None = None) -> Callable[[Command], Command]:
    """Give a command an option for each field of a dataclass. Its `**options` gets None for those not given.

    A field's type may be `Annotated` with its help, and after that with a dict of other keywords for Typer's `Option`.
    The field that `positional` names becomes a required argument.
    """

    def decorate(command: Command) -> Command:
        *own, _ = signature(command).parameters.values()
        added = [_parameter(field, field.name == positional) for field in fields(settings)]
        command.__signature__ = Signature([*own, *added])  # type: ignore[attr-defined]
        return command

    return decorate


def _parameter(field: Field[Any], positional: bool) -> Parameter:
    kind, text, *keywords = get_args(field.type) if get_origin(field.type) is Annotated else (field.type, "")
    if positional:
        argument = Argument(metavar=field.name.upper(), help=text)
        return Parameter(field.name, Parameter.KEYWORD_ONLY, annotation=Annotated[kind, argument])
    if field.default not in (MISSING, None) and kind is not bool:
        text += f" By default {field.default}."
    option = Option(help=text, **dict(*keywords))
    return Parameter(field.name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option])


def given(**values: Any) -> dict[str, Any]:
    """Return the options that the user gave, so that the others keep the defaults of whatever takes them."""
    return {name: value for name, value in values.items() if value is not None}
