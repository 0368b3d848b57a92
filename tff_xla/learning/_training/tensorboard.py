"""Writes each round's numbers for TensorBoard."""

import glob
import os
import time
from collections.abc import Mapping

from tensorboardX import event_file_writer, record_writer, summary
from tensorboardX.proto.event_pb2 import Event, SessionLog

from tff_xla.learning._training.folders import Directory

_FLUSH_SECONDS = 2


class Log:
    """An event file, which replaces what earlier ones show from the round `first` on.

    `SummaryWriter` cannot be made to write what is in its queue, and a run that is
    killed would then lack rounds that its checkpoint has.
    """

    def __init__(self, directory: Directory, first: int) -> None:
        folder = os.path.expanduser(directory)
        record_writer.directory_check(folder)
        self.is_new = not glob.glob("*tfevents*", root_dir=folder)
        # A file is named by the second, and would overwrite another of that second.
        self._file = event_file_writer.EventsWriter(
            os.path.join(folder, "events"), f".{time.time_ns()}"
        )
        self._flushed = 0.0
        start = SessionLog(status=SessionLog.START)
        for _ in range(2):  # TensorBoard ignores the first of a directory.
            event = Event(wall_time=time.time(), step=first, session_log=start)
            self._file.write_event(event)

    def add(self, number: int, values: Mapping[str, object]) -> None:
        """Writes those of a round's values that are single numbers."""
        event = Event(wall_time=time.time(), step=number)
        for name, value in values.items():
            if name != "round" and isinstance(value, int | float):
                event.summary.MergeFrom(summary.scalar(str(name), value))
        self._file.write_event(event)
        if time.monotonic() > self._flushed + _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        self._file.flush()
        self._flushed = time.monotonic()

    def close(self) -> None:
        self._file.close()
