"""The command's flags, and its last line."""

from __future__ import annotations

import argparse
import atexit
import contextlib
import os
import sys
from typing import Any

from tff_xla_bridge._src import importing, interpreter, tally
from tff_xla_bridge._src.command import programs

_COUNTS = {
    "default_num_clients": "the clients of a call whose argument has none",
    "max_concurrent_computation_calls": "how many clients TensorFlow runs at once",
    "cache_bytes": "how much client data each of the two processes may keep",
    "verify": "compare each computation's first N calls with native",
}
_SWITCHES = {
    "strict": "refuse a call with a part that the worker cannot run",
    "require_compiled": "refuse a call with any part that is not compiled",
}


def main() -> None:
    """Runs the program that `sys.argv` names."""
    parser = _parser()
    flags = vars(parser.parse_args())
    program, is_module = flags.pop("program"), flags.pop("m", False)
    if program[:1] == ["--"]:
        del program[0]
    if not program:
        parser.error("name a script, or a module after -m")
    try:
        python = interpreter.find(flags.get("python"))
    except (RuntimeError, FileNotFoundError) as error:
        sys.exit(str(error))
    if "python" in flags:
        flags["python"] = python  # The program may change its directory.
    importing.after_tff(lambda: _replace_contexts(flags))
    # Registered first, so it follows the program's threads, handlers and traceback.
    atexit.register(_say_what_was_compiled, os.getpid())
    programs.run(program, is_module)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tff_xla_bridge",
        usage="%(prog)s [flags] (script | -m module) [its arguments]",
        description="Runs an unchanged TFF 0.87 program on tff_xla.",
        epilog="A flag overrides that argument in each of the program's contexts.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )

    def add(name: str, **options: Any) -> None:  # absl's users write underscores.
        spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        parser.add_argument(*spellings, **options)

    parser.add_argument("-m", action="store_true", help="the program is a module")
    for name, text in _SWITCHES.items():
        add(name, action="store_true", help=text)
    for name, text in _COUNTS.items():
        add(name, type=_count, metavar="N", help=text)
    add("python", metavar="PATH", help="the worker's Python, which has tff_xla")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected 0 or more, got {text!r}")
    return int(text)


def _replace_contexts(flags: dict[str, Any]) -> None:
    from tff_xla_bridge._src.command import replacing  # It imports TFF.

    replacing.replace_contexts(flags)


def _say_what_was_compiled(owner: int) -> None:
    if os.getpid() == owner:  # A fork inherits the handler.
        with contextlib.suppress(OSError, ValueError):  # Closed.
            sys.stdout.flush()
        print(f"tff_xla_bridge: {tally.summary()}", file=sys.stderr)
