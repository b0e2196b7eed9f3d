"""What Python's own library lacks on Windows. Import it only there."""

import sys

assert sys.platform == "win32"

import msvcrt
import os
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pywintypes
import win32api
import win32con
import win32console
import win32file
import win32job
import win32pipe
import win32security


@contextmanager
def _as_os_error(path: Path | None = None) -> Iterator[None]:
    try:
        yield
    except pywintypes.error as error:
        raise OSError(0, error.strerror, path and str(path), error.winerror) from None


def current_user() -> str:
    """As access lists name them."""
    with closing(win32security.OpenProcessToken(win32api.GetCurrentProcess(), win32con.TOKEN_QUERY)) as token:
        user, _ = win32security.GetTokenInformation(token, win32security.TokenUser)
    return str(win32security.ConvertSidToStringSid(user))


def create_private(path: Path) -> int:
    """The descriptor of a new file whose access list names only this user, whatever its folder's says."""
    with _as_os_error(path):
        attributes = pywintypes.SECURITY_ATTRIBUTES()
        attributes.bInheritHandle = False
        attributes.SECURITY_DESCRIPTOR = win32security.ConvertStringSecurityDescriptorToSecurityDescriptor(
            f"D:P(A;;FA;;;{current_user()})", win32security.SDDL_REVISION_1
        )
        handle = win32file.CreateFile(
            str(path),
            win32con.GENERIC_WRITE,
            win32con.FILE_SHARE_READ,
            attributes,
            win32con.CREATE_NEW,
            0,
            None,
        )
    return msvcrt.open_osfhandle(handle.Detach(), os.O_WRONLY | os.O_NOINHERIT)


def change_time(path: Path) -> int:
    """Python's `st_ctime` is the time of creation here."""
    with path.open("rb") as file, _as_os_error(path):
        handle = msvcrt.get_osfhandle(file.fileno())
        changed = win32file.GetFileInformationByHandleEx(handle, win32file.FileBasicInfo)["ChangeTime"]
    return int(changed.timestamp() * 1e9)


@contextmanager
def job_for(pid: int) -> Iterator[None]:
    """The process, and all that it starts from now on, end with the block or with this process."""
    with closing(win32job.CreateJobObject(None, "")) as job:
        with _as_os_error():
            limits = win32job.QueryInformationJobObject(job, win32job.JobObjectExtendedLimitInformation)
            limits["BasicLimitInformation"]["LimitFlags"] = win32job.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
            win32job.SetInformationJobObject(job, win32job.JobObjectExtendedLimitInformation, limits)
            rights = win32con.PROCESS_SET_QUOTA | win32con.PROCESS_TERMINATE
            with closing(win32api.OpenProcess(rights, False, pid)) as process:
                win32job.AssignProcessToJobObject(job, process)
        yield


def is_console(descriptor: int) -> bool:
    """`isatty` is true of NUL too."""
    with suppress(pywintypes.error):
        win32console.PyConsoleScreenBufferType(msvcrt.get_osfhandle(descriptor)).GetConsoleMode()
        return True
    return False


def waiting_bytes(descriptor: int) -> int:
    """In a pipe or a file."""
    if not stat.S_ISFIFO((status := os.fstat(descriptor)).st_mode):
        return status.st_size
    with _as_os_error():
        return int(win32pipe.PeekNamedPipe(msvcrt.get_osfhandle(descriptor), 0)[1])
