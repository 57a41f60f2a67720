"""The `facenoise` program."""

import logging
import sys

from facenoise.cli.app import app
from facenoise.errors import UserError
from facenoise.progress import console, log


class _ConsoleHandler(logging.Handler):
    """Prints above any progress bar, and never reads a user's brackets as markup."""

    def emit(self, record: logging.LogRecord) -> None:
        alert = record.levelno >= logging.WARNING
        line = f"{record.levelname.capitalize()}: " * alert + record.getMessage()
        style = {logging.WARNING: "yellow", logging.ERROR: "red"}.get(record.levelno)
        console.print(line, style=style, markup=False, emoji=False, highlight=False, soft_wrap=True)


def main(*subcommand: str) -> None:
    """The scripts in tools/ and data_prep/ name their subcommand."""
    log.handlers[:] = [_ConsoleHandler()]
    log.setLevel(logging.INFO)
    try:
        app(args=_repeat_options([*subcommand, *sys.argv[1:]]), prog_name="facenoise")
    except UserError as error:
        log.error("%s", error)
        sys.exit(1)
    except OSError as error:
        log.error("%s", f"{error.filename}: {error.strerror}." if error.filename else f"{error}.")
        sys.exit(1)


def _repeat_options(arguments: list[str]) -> list[str]:
    """`--set a=1 b=2` becomes `--set a=1 --set b=2`."""
    spelled_out: list[str] = []
    for argument in arguments:
        option = spelled_out[-2] if len(spelled_out) >= 2 else None
        continues = not argument.startswith("-") and (option == "--eval" or (option == "--set" and "=" in argument))
        spelled_out += [str(option), argument] if continues else [argument]
    return spelled_out
