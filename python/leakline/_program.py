"""Finds the `leakline` program."""

from __future__ import annotations

import os
import shutil
import sys
import sysconfig


class LeaklineError(RuntimeError):
    """leakline could not do what was asked. The message says what to do."""


def program() -> str:
    """The one that started this job; else the one that was installed with this package; else the PATH's."""
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable), *os.get_exec_path()]
    folders.append(sysconfig.get_path("scripts", "posix_user"))
    own = os.environ.get("LEAKLINE_PROGRAM")
    found = (own and shutil.which(own)) or shutil.which("leakline", path=os.pathsep.join(folders))
    if not found:
        raise LeaklineError("the leakline program is not installed. Install the wheel, or put it on the PATH")
    return found
