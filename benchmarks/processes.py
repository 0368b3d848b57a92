"""The benchmark's handle on a child, which is stopped unless it is its turn."""

import contextlib
import multiprocessing
import os
import pathlib
import pickle
import re
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any

import psutil

from benchmarks.environments import ROOT


class ChildError(Exception):
    """Its arguments are a status, `missing` or `failed`, and the cause."""


class Child:
    def __init__(
        self, python: str, variables: dict[str, str], timeout: float | None
    ) -> None:
        self._timeout = timeout
        self.peak_bytes = 0  # Of the child and its workers together.
        self._folder = tempfile.TemporaryDirectory()
        self._log = pathlib.Path(self._folder.name, "log")
        self._connection, theirs = multiprocessing.Pipe()
        with theirs, self._log.open("wb") as log:
            self._process = psutil.Popen(
                [python, "-m", "benchmarks.child", str(theirs.fileno())],
                cwd=ROOT,
                env=os.environ | variables | {"TMPDIR": self._folder.name},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
            )
        self._family: list[psutil.Process] = [self._process]

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the child's `Contestant`."""
        self._each(psutil.Process.resume)
        try:
            # If `send` fails, collecting its traceback crashes Python 3.12.1.
            self._connection.send_bytes(pickle.dumps((method, arguments)))
            if not self._connection.poll(self._timeout):
                raise ChildError("failed", f"It gave no answer in {self._timeout:g} s.")
            status, answer = self._connection.recv()
        except (EOFError, ConnectionError):
            code = self._process.wait()
            output = self._log.read_text(errors="replace")[-2000:]
            raise ChildError(
                "failed", f"{output}It ended with status {code}."
            ) from None
        self._find_workers()
        self._each(psutil.Process.suspend)  # Idle thread pools spin.
        if status != "ok":
            raise ChildError(status, answer)
        return answer

    def note_memory(self) -> None:
        self.peak_bytes = max(self.peak_bytes, sum(self._each(_peak_bytes)))

    def close(self) -> None:
        self._find_workers()
        self._each(psutil.Process.kill)  # TFF's worker would outlive its parent.
        self._process.wait()
        self._connection.close()
        self._folder.cleanup()

    def _find_workers(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._family = [self._process, *self._process.children(recursive=True)]

    def _each(self, action: Callable[[psutil.Process], Any]) -> list[Any]:
        results = []
        for process in self._family:
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
                results.append(action(process))
        return results


def _peak_bytes(process: psutil.Process) -> int:
    if not psutil.LINUX:  # Only the size between rounds is known.
        return process.memory_info().rss
    status = pathlib.Path(f"/proc/{process.pid}/status").read_text()
    match = re.search(r"VmHWM:\s*(\d+) kB", status)
    # Some sandboxes do not keep the peak.
    return int(match[1]) * 1024 if match else process.memory_info().rss
