"""The latest responses, kept in memory so that a later request can name one in place of its history."""

import json
import re
import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from forerun.server.apis.adapter import new_id
from forerun.server.errors import RefusalError, dump

MAX_BYTES = 32 << 20
MAX_RESPONSES = 1024
MAX_HISTORY_BYTES = 16 << 20
"""Of one response with all that led to it, and of what one request's references come to."""

_RESPONSE_ID = re.compile(r"resp_(?P<conversation>[0-9a-f]{16})[0-9a-f]{24}")
_ITEM_ID = re.compile(r"[a-z]+_(?P<response>[0-9a-f]{40})_\d+")


def conversation_of(response_id: object) -> str | None:
    """An id starts with its conversation's name, by which a cluster finds the replica that has it."""
    found = _RESPONSE_ID.fullmatch(response_id) if isinstance(response_id, str) else None
    return found["conversation"] if found else None


def stored_conversation(fields: dict[str, Any]) -> str | None:
    """That of the response which a request's body names, or of the first item that it refers to."""
    items = fields.get("input")
    ids = (str(each.get("id")) for each in items if _is_reference(each)) if isinstance(items, list) else ()
    found = next(filter(None, map(_ITEM_ID.fullmatch, ids)), None)
    return conversation_of(fields.get("previous_response_id") or (found and f"resp_{found['response']}"))


def new_response_id(conversation: str) -> str:
    return new_id(f"resp_{conversation}")


def item_key(response_id: str, number: int) -> str:
    """An item's id is a prefix and this, so that it leads to its response."""
    return f"{response_id.removeprefix('resp_')}_{number}"


class _Stored(NamedTuple):
    """As JSON, whose size is known."""

    history: str
    response: str

    @property
    def size(self) -> int:
        return len(self.history) + len(self.response)


class ResponseStore:
    """The least recently used go first. Safe to use from several threads."""

    def __init__(self) -> None:
        self._stored: OrderedDict[str, _Stored] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def keep(self, history: str, response: dict[str, Any]) -> bool:
        """False if it is too large."""
        stored = _Stored(history, dump(response))
        if stored.size > MAX_HISTORY_BYTES:
            return False
        with self._lock:
            self._stored[response["id"]] = stored
            self._size += stored.size
            while self._size > MAX_BYTES or len(self._stored) > MAX_RESPONSES:
                self._size -= self._stored.popitem(last=False)[1].size
        return True

    def response(self, response_id: str) -> Any:
        return json.loads(self._find(response_id, "the response", 404).response)

    def delete(self, response_id: str) -> None:
        self._find(response_id, "the response", 404)
        with self._lock:
            if stored := self._stored.pop(response_id, None):
                self._size -= stored.size

    def resolve(self, previous_id: str, items: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """All that led to `previous_id` and came of it, and then `items`, with each reference replaced."""
        history, referred = [], 0
        if previous_id:
            previous = self._find(previous_id, "previous_response_id", 400)
            history = [*json.loads(previous.history), *json.loads(previous.response)["output"]]
        outputs = cache(self._outputs)
        for item in items:
            if _is_reference(item):
                name = str(item.get("id"))
                found = _ITEM_ID.fullmatch(name)
                text = outputs(f"resp_{found['response']}").get(name) if found else None
                if text is None:
                    raise _missing("the item_reference", name, 400)
                if (referred := referred + len(text)) > MAX_HISTORY_BYTES:
                    raise RefusalError(f"the references come to more than {MAX_HISTORY_BYTES >> 20} MiB", 413)
                item = json.loads(text)
            history.append(item)
        return history

    def _outputs(self, response_id: str) -> dict[str, str]:
        response = json.loads(self._find(response_id, "an item_reference's response", 400).response)
        return {item["id"]: dump(item) for item in response["output"]}

    def _find(self, response_id: str, what: str, status: int) -> _Stored:
        with self._lock:
            if response_id not in self._stored:
                raise _missing(what, response_id, status)
            self._stored.move_to_end(response_id)
            return self._stored[response_id]


def _is_reference(item: dict[str, Any]) -> bool:
    """Its type may be left out."""
    given = {key for key, value in item.items() if value is not None}
    return item.get("type") == "item_reference" or given == {"id"}


def _missing(what: str, name: str, status: int) -> RefusalError:
    return RefusalError(
        f"{what} {name!r:.80} is not stored: the server keeps only its latest responses, "
        "and only while it runs; send the history itself",
        status,
        "previous_response_not_found",
    )
