"""The `facenoise` command-line program."""

import io
import logging
import signal
import sys
from contextlib import nullcontext, redirect_stdout

from facenoise.cli.app import app
from facenoise.cli.output import is_silent_rank
from facenoise.errors import Stopped, UserError, describe
from facenoise.progress import console, log

# Under torchrun, all ranks share the work of these commands. Rank 0 runs every other command alone.
_SHARED_COMMANDS = ("train", "verify", "compare", "audit", "embed", "overlap", "doctor")


class _ConsoleHandler(logging.Handler):
    """A log handler that prints above any progress bar, and never treats brackets in a message as markup."""

    def emit(self, record: logging.LogRecord) -> None:
        line = record.getMessage()
        if record.levelno >= logging.WARNING:
            line = f"{record.levelname.capitalize()}: {line}"
        style = {logging.WARNING: "yellow", logging.ERROR: "red"}.get(record.levelno)
        console.print(line, style=style, markup=False, emoji=False, highlight=False, soft_wrap=True)


def main(*subcommand: str) -> None:
    """Run the program. The scripts in tools/ and data_prep/ pass the name of their `subcommand`."""
    log.handlers[:] = [_ConsoleHandler()]
    log.setLevel(logging.INFO)
    arguments = _repeat_options([*subcommand, *sys.argv[1:]])
    silent = is_silent_rank()
    if silent and not (arguments and arguments[0] in _SHARED_COMMANDS):
        return
    try:
        with redirect_stdout(io.StringIO()) if silent else nullcontext():
            app(args=arguments, prog_name="facenoise")
    except (UserError, OSError) as error:
        log.error("%s", describe(error))
        sys.exit(1)
    except Stopped as stop:
        if not silent:
            log.warning("%s Run the same command to resume.", stop)
        sys.exit(128 + signal.SIGTERM)


def _repeat_options(arguments: list[str]) -> list[str]:
    """Repeat an option before each of its values, so that `--set a=1 b=2` becomes `--set a=1 --set b=2`."""
    spelled_out: list[str] = []
    for argument in arguments:
        option = spelled_out[-2] if len(spelled_out) >= 2 else None
        continues = not argument.startswith("-") and (
            option == "--eval" or (option in ("--set", "--grid") and "=" in argument)
        )
        spelled_out += [str(option), argument] if continues else [argument]
    return spelled_out
