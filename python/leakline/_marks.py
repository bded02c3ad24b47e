"""Marks epochs from inside a job."""

from __future__ import annotations

import os
import subprocess
import sys
from contextlib import suppress

from ._program import LeaklineError, program

_SYSTEM_SOCKET = "/run/leakline/leaklined.sock"
_PRIVATE_SOCKETS = b"@leakline/daemon/"
_MAX_LABEL_BYTES = 200
# The longest that a daemon which has stopped can hold the job up.
_PATIENCE_SECONDS = 5


def _may_be_traced() -> bool:
    if os.environ.get("LEAKLINE_CONNECT") or os.path.exists(_SYSTEM_SOCKET):
        return True
    with open("/proc/net/unix", "rb") as sockets:
        return _PRIVATE_SOCKETS in sockets.read()


def epoch(label: object = "") -> None:
    """Ends the running epoch of the trace that this process is in, and starts one with this label.

    It does nothing if there is no such trace, and never raises. Every rank may call it: only the first
    process to do so is heeded.
    """
    with suppress(OSError, LeaklineError, subprocess.SubprocessError):
        if sys.platform == "linux" and _may_be_traced():
            text = str(label).replace("\0", "").encode(errors="replace")[:_MAX_LABEL_BYTES]
            subprocess.run(
                [program(), "mark", "--if-traced", b"--label=" + text.decode(errors="ignore").encode()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                # This lets Python spawn it without a fork, which would be slow in a large job.
                close_fds=False,
                timeout=_PATIENCE_SECONDS,
                check=False,
            )
