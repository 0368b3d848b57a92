"""The worker, as a child process on two private pipes."""

from __future__ import annotations

import collections
import contextlib
import fcntl
import os
import selectors
import signal
import subprocess
import sys
import threading
import weakref
from typing import IO

from tff_xla_bridge._src import interpreter, wire
from tff_xla_bridge._src.cancellation import CancelToken

_PIPE_BYTES = 1 << 20  # The most that Linux grants by default.
_LAST_LINES = 30
_GRACE_SECONDS = 2


class Process:
    """A worker, which ends when this object is dropped or `stop` is called.

    It starts at once, so that it imports JAX while the user builds a computation.
    """

    def __init__(self, python: str) -> None:
        self._python, self._owner = python, os.getpid()
        (their_in, our_out), (our_in, their_out) = _pipe(), _pipe()
        self._writer = open(our_out, "wb", 1 << 16)  # noqa: SIM115
        self._reader = open(our_in, "rb", 1 << 16)  # noqa: SIM115
        try:
            self._child = subprocess.Popen(
                [python, "-m", "tff_xla._src.worker", str(their_in), str(their_out)],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=(their_in, their_out),
                env=interpreter.environment(),
                start_new_session=True,  # Ctrl-C is for the bridge to handle.
            )
        finally:
            os.close(their_in)
            os.close(their_out)
        self._greeted = False
        self._last_lines: collections.deque[str] = collections.deque(maxlen=_LAST_LINES)
        self._echo = threading.Thread(
            target=_echo, args=[self._child.stderr, self._last_lines], daemon=True
        )
        self._echo.start()
        self.stop = weakref.finalize(
            self, _stop, self._child, self._owner, [self._writer, self._reader]
        )

    @property
    def usable(self) -> bool:
        """False once stopped, in a fork, and if it has died since its last answer."""
        if not self.stop.alive or self._owner != os.getpid():
            return False
        return not self._greeted or self._child.poll() is None

    def exchange(self, message: wire.Message, token: CancelToken) -> wire.Message:
        """Sends a message, and returns the worker's next one."""
        try:
            if not self._greeted:
                self._await(token)
                self._greet(self._reader.readline(len(wire.GREETING) + 10))
            wire.send(self._writer, message)
            self._await(token)
            return wire.receive(self._reader)
        except (EOFError, BrokenPipeError):
            raise RuntimeError(self._describe_exit()) from None
        except wire.CorruptError as error:
            raise RuntimeError(
                f"The tff_xla worker in {self._python} is out of step. {error} The "
                "next call starts another."
            ) from None

    def _await(self, token: CancelToken) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._reader, selectors.EVENT_READ)
            token.wait(selector.select)

    def _greet(self, line: bytes) -> None:
        if not line:
            raise EOFError
        if line != wire.GREETING:
            raise RuntimeError(
                f"The worker in {self._python} says {line.strip()!r}, but this bridge "
                f"needs {wire.GREETING.strip()!r}. Install tff_xla and tff_xla_bridge "
                "from the same clone, as `bridge/install.py` does."
            )
        self._greeted = True

    def _describe_exit(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_GRACE_SECONDS)
        self.stop()
        self._echo.join(_GRACE_SECONDS)
        status = self._child.returncode
        fate = f"exited with status {status}"
        if status < 0:
            fate = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        if status == -signal.SIGKILL:
            fate += ", which is also how the system ends a process that lacks memory"
        output = "".join(self._last_lines).rstrip()
        output = f" Its last output:\n\n{output}\n\n" if output else " "
        advice = "The next call starts another."
        if not self._greeted:
            advice = f"It never got ready. {interpreter.how_to_make()}"
        return f"The tff_xla worker in {self._python} {fate}.{output}{advice}"


def _pipe() -> tuple[int, int]:
    ends = os.pipe()
    with contextlib.suppress(AttributeError, OSError):  # Only Linux, from Python 3.10.
        fcntl.fcntl(ends[0], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return ends


def _echo(output: IO[bytes], last_lines: collections.deque[str]) -> None:
    """Copies to `sys.stderr`, which in a notebook is not the inherited descriptor."""
    with output:
        for line in output:
            last_lines.append(line.decode(errors="replace"))
            with contextlib.suppress(AttributeError, OSError, ValueError):  # Closed.
                sys.stderr.write(last_lines[-1])


def _stop(child: subprocess.Popen[bytes], owner: int, pipes: list[IO[bytes]]) -> None:
    if os.getpid() != owner:  # A fork must leave its parent's worker alone.
        return
    if child.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # Its Python may be a wrapper script.
        child.wait()
    for pipe in pipes:
        with contextlib.suppress(BrokenPipeError):
            pipe.close()
