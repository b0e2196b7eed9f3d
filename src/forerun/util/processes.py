"""Child processes that take their own children with them."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

if sys.platform == "win32":
    import psutil

    from forerun.util.windows import job_for

    _SUSPENDED = 0x4

    @contextmanager
    def process_tree(command: str | list[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
        """As on other systems. The process runs only once it is in its job, so no child can start outside."""
        flags = _SUSPENDED | subprocess.CREATE_NO_WINDOW
        with subprocess.Popen(command, creationflags=flags, **options) as process:
            try:
                with job_for(process.pid):
                    psutil.Process(process.pid).resume()
                    yield process
            finally:
                process.kill()

else:

    @contextmanager
    def process_tree(command: str | list[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
        """A process away from the user's terminal. It ends with the block, as does all that it started."""
        process = subprocess.Popen(command, start_new_session=True, **options)
        try:
            yield process
        finally:
            with suppress(OSError):  # they have all ended
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.wait()
