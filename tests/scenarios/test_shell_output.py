"""The shell server's store of output, with limits small enough to reach."""

import os
import random
import time

import pytest
import shells

from onceward.servers.shell import output, receipts
from onceward.servers.shell.shapes import ReadOutput

ID = "0" * 32


@pytest.fixture
def outputs(tmp_path, monkeypatch):
    for name, value in {"SHOWN": 8, "KEPT_HEAD": 40, "KEPT_TAIL": 20, "KEPT_IN_ALL": 25}.items():
        monkeypatch.setattr(output, name, value)
    return output.Outputs(tmp_path)


def captured(outputs, data, output_id=ID, step=7):
    capture = outputs.capture(output_id, "stdout")
    for start in range(0, len(data), step):
        capture.add(data[start : start + step])
    capture.close()
    return capture


def test_output_of_any_length_is_replayed_and_paged_as_it_was_printed(outputs):
    dice = random.Random(1)
    for length in range(1, 90):
        text, output_id = "".join(dice.choices("abcdef", k=length)), f"{length:032}"
        ends = captured(outputs, text.encode(), output_id, dice.randint(1, 50)).ends()
        assert outputs.ends(output_id, "stdout") == ends
        assert (ends.text() == text) == (length <= 16)
        offset, paged = 0, ""
        while offset is not None:
            page = outputs.page(ReadOutput(output_id=output_id, offset=offset, limit=9))
            offset, paged = page.next_offset, paged + page.text
        assert paged == (text if length <= 60 else text[:40] + text[-20:])


def test_a_disk_that_takes_nothing_still_leaves_the_ends(outputs, tmp_path):
    tmp_path.rmdir()
    text = captured(outputs, b"01234567-middle-76543210").ends().text()
    assert text == "01234567\n[8 bytes left out, from offset 8]\n76543210"


@pytest.mark.parametrize(("days", "left"), [([0, 1, 2], [0, 1]), ([8, 0], [1])])
def test_the_oldest_output_makes_room(outputs, tmp_path, days, left):
    for number, age in enumerate(days):
        captured(outputs, b"x" * 10, str(number))
        os.utime(tmp_path / f"{number}.stdout", (0, time.time() - age * 86_400))
    outputs.prune()
    assert sorted(int(file.stem) for file in tmp_path.iterdir()) == left


def test_a_secret_is_masked_on_disk_however_it_is_split(outputs, tmp_path):
    printed = b"key=hunter2!" * 9
    for step in range(1, 20):
        capture = outputs.capture(ID, "stdout", [b"hunter2"])
        for start in range(0, len(printed), step):
            capture.add(printed[start : start + step])
        capture.close()
        assert outputs.page(ReadOutput(output_id=ID, limit=36)).text == "key=*******!" * 3
        assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.iterdir())
        assert capture.ends().head == b"key=hunt"


def test_an_old_receipt_is_removed_unless_its_command_still_runs(tmp_path):
    old, running, new = (receipts.Receipt(tmp_path, name, "request") for name in "abc")
    for each in (old, running):
        each.begin()
        os.utime(tmp_path / each.name, (0, time.time() - receipts.KEPT_SECONDS - 60))
    assert running.try_lock()
    receipts.prune(tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {running.name, new.name}
    assert not old.try_lock() and old.try_lock() and (tmp_path / old.name).exists()


def test_a_stored_output_lacks_the_credentials_of_its_command(rig):
    secret, client = "hunter2-hunter2", shells.start(rig)
    asked = {"command": "echo $API_TOKEN $PLAIN", "env": {"API_TOKEN": secret, "PLAIN": "visible"}}
    assert shells.run(client, **asked, request_id="r")["stdout"] == f"{secret} visible\n"
    assert shells.run(client, **asked, request_id="r")["stdout"] == f"{'*' * 15} visible\n"
