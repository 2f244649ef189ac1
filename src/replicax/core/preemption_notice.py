"""Tells `replicax launch` that this process stops because its job was preempted.

A script that leaves its loop after `save_if_preempted` exits with 0, just as a finished one does.
So the launcher names a file for each task, which exists while the task is about to stop.
"""

import contextlib
import os
import pathlib
import signal

NOTICE_VARIABLE = "REPLICAX_PREEMPTION_NOTICE"
# What a shell reports for a process that SIGTERM has ended. Schedulers retry it.
PREEMPTED_STATUS = 128 + signal.SIGTERM

_noticed_topic: str | None = None


def record(topic: str, is_preempted: bool) -> None:
    """Notes the answer of one poll. A script that polls again has chosen to go on."""
    global _noticed_topic
    if not (is_preempted or topic == _noticed_topic) or NOTICE_VARIABLE not in os.environ:
        return
    _noticed_topic = topic if is_preempted else None
    notice = pathlib.Path(os.environ[NOTICE_VARIABLE])
    with contextlib.suppress(OSError):  # Nothing may stand in the way of the save.
        notice.touch() if is_preempted else notice.unlink()
