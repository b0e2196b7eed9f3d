"""What differs between operating systems."""

import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

WINDOWS = sys.platform == "win32"

STOP = signal.SIGBREAK if WINDOWS else signal.SIGTERM
"""The signal that asks a program to end. Windows's SIGTERM cannot be caught."""


def windows_lacks(what):
    return pytest.mark.skipif(WINDOWS, reason=f"Windows has no {what}")


def _can_link():
    with tempfile.TemporaryDirectory() as folder:
        try:
            Path(folder, "link").symlink_to(folder)
        except OSError:
            return False
        return Path(folder, "link").is_symlink()


CAN_LINK = _can_link()
needs_links = pytest.mark.skipif(not CAN_LINK, reason="Windows allows symbolic links only in developer mode")


def home_at(folder):
    return dict.fromkeys(("HOME", "USERPROFILE"), str(folder))


def user_folders_at(folder):
    """The variables that put a user's settings, state and data in this folder."""
    names = "XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"
    return dict.fromkeys(names, str(folder))


def is_private(file):
    """Whether only its owner, and the system, may read it."""
    if not WINDOWS:
        return file.stat().st_mode & 0o777 == 0o600
    import win32api
    import win32security as security

    access = security.GetFileSecurity(
        str(file), security.DACL_SECURITY_INFORMATION
    ).GetSecurityDescriptorDacl()
    allowed = {str(access.GetAce(n)[-1]) for n in range(access.GetAceCount())}
    user = security.LookupAccountName(None, win32api.GetUserName())[0]
    return allowed - {str(security.CreateWellKnownSid(security.WinLocalSystemSid))} == {str(user)}


_RELAY = """
import os, runpy, signal, sys, threading, time

def relay(folder):
    while True:
        for name in os.listdir(folder):
            os.rmdir(os.path.join(folder, name))
            signal.raise_signal(int(name))
        time.sleep(0.02)

threading.Thread(target=relay, args=[sys.argv.pop(1)], daemon=True).start()
runpy.run_module("forerun", run_name="__main__")
"""


class _Relayed(subprocess.Popen):
    """A console's Ctrl-C would reach the tests too. So a thread raises it, as a console does."""

    def __init__(self, line, **options):
        self._signals = tempfile.TemporaryDirectory()
        start = line.index("-m")
        super().__init__([*line[:start], "-c", _RELAY, self._signals.name, *line[start + 2 :]], **options)

    def send_signal(self, number):
        Path(self._signals.name, str(int(number))).mkdir()


Signallable = _Relayed if WINDOWS else subprocess.Popen
"""Starts a `command_line` whose `send_signal` takes SIGINT and `STOP`."""
