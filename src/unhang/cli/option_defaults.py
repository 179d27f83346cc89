"""What every command gets without asking: UNHANG_* variables for its options, and completion of paths."""

import click
from click.shell_completion import CompletionItem, get_completion_class

SHELLS = ("bash", "zsh", "fish")
EPILOG = "Each option can also be set by a variable: {flag} by {variable}, and so on."
_PATH_KINDS = {
    "FILE": "file",
    "EXE": "file",
    "PATH": "file",
    "PATHS": "file",
    "COMMAND": "file",
    "DIR": "dir",
}


class _PathText(click.types.StringParamType):
    """Completes as a path. Unlike click.Path it touches no filesystem, which may be the one that hangs."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        return [CompletionItem(incomplete, type=self.kind)]


def variable(flag: str) -> str:
    return "UNHANG_" + flag.lstrip("-").replace("-", "_").upper()


def add_variables(command: click.Command) -> click.Command:
    for param in command.params:
        if isinstance(param, click.Option):
            flag = max(param.opts, key=len)
            param.envvar = param.envvar or variable(flag)
            command.epilog = command.epilog or EPILOG.format(flag=flag, variable=param.envvar)
        kind = _PATH_KINDS.get((param.metavar or param.name or "").upper().strip("[]. -"))
        if kind and param.type in (click.STRING, click.UNPROCESSED):
            param.type = _PathText(kind)
    return command


def complaint(error: click.ClickException) -> str:
    """A bad value that came from a variable is blamed on the variable, not on a flag that was never typed."""
    if isinstance(error, click.BadParameter) and error.ctx and isinstance(error.param, click.Option):
        source = error.ctx.get_parameter_source(error.param.name or "")
        if source is click.core.ParameterSource.ENVIRONMENT:
            return f"{error.param.envvar}: {error.message}"
    return " ".join(error.format_message().split())


def print_completion(ctx: click.Context, _: click.Parameter, shell: str | None) -> None:
    if shell and not ctx.resilient_parsing and (completer := get_completion_class(shell)):
        click.echo(completer(ctx.command, {}, "unhang", "_UNHANG_COMPLETE").source())
        ctx.exit()
