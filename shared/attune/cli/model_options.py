"""Generate command-line options from a record's fields, so that each option is declared once.

A command annotates its record parameters with strings, such as "attune.DataOptions". These are evaluated only
when the command is selected, which saves a third of the run time of `--help` and `status`.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer
from typer.core import TyperGroup
from typer.main import get_command


def expand_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add an option for each field of `command`'s `Record` parameters that has a description.

    A field's `title`, if any, names its section in `--help`. The result must be registered on an app from
    `create_command_group`.
    """

    def placeholder() -> None:
        raise TypeError(f"{command.__name__} must be registered on an app from `create_command_group`.")

    placeholder.__name__, placeholder.__doc__ = command.__name__, command.__doc__
    vars(placeholder)["unexpanded_command"] = command
    return placeholder


class _LazyOptionsGroup(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, command, remaining_args = super().resolve_command(ctx, args)
        return name, command and load_command_options(command), remaining_args


def create_command_group(description: str, name: str | None = None) -> typer.Typer:
    return typer.Typer(
        name=name,
        cls=_LazyOptionsGroup,
        help=description,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        suggest_commands=False,  # click already prints a suggestion
    )


def load_command_options(command: Any) -> Any:
    """Return the click command with its record options expanded."""
    if not hasattr(command.callback, "unexpanded_command"):
        return command
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command(command.name)(_expand_signature(command.callback.unexpanded_command))
    return get_command(app)


def _expand_signature(command: Callable[..., None]) -> Callable[..., None]:
    from attune.schema.record import Record

    signature = inspect.signature(command, eval_str=True)
    records = {
        name: parameter.annotation
        for name, parameter in signature.parameters.items()
        if isinstance(parameter.annotation, type) and issubclass(parameter.annotation, Record)
    }
    fields = {
        name: {key: field for key, field in record.model_fields.items() if field.description}
        for name, record in records.items()
    }
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for n, p in signature.parameters.items() if n not in records]
    for described_fields in fields.values():
        for key, field in described_fields.items():
            option = typer.Option(
                f"--{key.replace('_', '-')}", help=field.description, rich_help_panel=field.title
            )
            parameters.append(
                inspect.Parameter(
                    key,
                    inspect.Parameter.KEYWORD_ONLY,
                    default=field.default,
                    annotation=Annotated[field.annotation, option],
                )
            )

    @wraps(command)
    def run_command(**values: Any) -> None:
        instances = {
            name: records[name](**{key: values.pop(key) for key in fields[name]}) for name in records
        }
        command(**values, **instances)

    vars(run_command)["__signature__"] = signature.replace(parameters=parameters)
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
