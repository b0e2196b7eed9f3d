"""What a program could name in the first release is still there."""

import json

import pytest

from tests.released import interface
from tests.released.interface import RELEASED


def missing(released, today):
    lost = {key: sorted({*names} - today.get(key, set())) for key, names in released.items()}
    return {key: names for key, names in lost.items() if names}


def versions(records):
    return {record["setup"]["version"] for record in records if "setup" in record}


@pytest.mark.parametrize("part", ["flags", "python", "server"])
def test_no_name_is_gone(part):
    listed = json.loads((RELEASED / "interface.json").read_text())[part]
    assert listed
    assert missing({key: names.split() for key, names in listed.items()}, getattr(interface, part)()) == {}


@pytest.mark.parametrize("command", interface.REPORTS)
def test_no_json_field_is_gone(command, tmp_path):
    """Forerun only writes these records, so it is other programs that must go on reading them."""
    released = json.loads((RELEASED / "reports.json").read_text())[command]
    today = interface.records(command, tmp_path)
    assert released
    assert interface.fields(released) - interface.fields(today) == set()
    assert versions(today) == versions(released)
