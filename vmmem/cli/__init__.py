"""The ``vmmem`` command. Each subcommand is a module with ``add_arguments`` and ``execute``."""

import argparse
from collections.abc import Sequence

import vmmem
from vmmem.cli import console, info, plan, replay, report, run

_COMMANDS = {"run": run, "info": info, "replay": replay, "report": report, "plan": plan}
# What a shell reports for a command that SIGINT or SIGPIPE ended.
_INTERRUPTED, _BROKEN_PIPE = 130, 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("vmmem", description=vmmem.__doc__)
    parser.add_argument("--version", action="version", version=f"vmmem {vmmem.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        about = module.__doc__
        module.add_arguments(commands.add_parser(name, help=about, description=about))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    prefix = "vmmem"
    try:
        with console.checked_stdout():
            args = _parser().parse_args(argv)
            prefix = f"vmmem {args.command}"
            status: int = _COMMANDS[args.command].execute(args)
            return status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (vmmem.Error, OSError, MemoryError) as error:
        console.print_to_stderr(f"{prefix}: error: {console.explain(error)}")
        return _BROKEN_PIPE if isinstance(error, BrokenPipeError) else console.ERROR_STATUS
