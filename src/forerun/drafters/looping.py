"""What the drafters share that guess in the device's loop (`contracts/loop.py`)."""

from typing import Any

import numpy as np

from forerun.contracts.batch import Rows
from forerun.contracts.loop import DraftRows

_NO_ROWS = np.zeros(0, np.int32)


def without_rows(pages: Any, **more: Any) -> Rows[Any]:
    return Rows(_NO_ROWS, _NO_ROWS, _NO_ROWS, _NO_ROWS, _NO_ROWS, pages, **more)


def room_for(rows: Rows[Any], bound: int) -> DraftRows[Any]:
    """What the host gives `LoopOps.draft_rows`, for at most `bound` rows."""
    column = np.zeros(len(rows.pages), np.int32)
    return DraftRows(rows, np.zeros(bound, np.int32), column, column)
