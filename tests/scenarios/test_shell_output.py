"""The shell server's store of output, with limits small enough to reach."""

import os
import random
import time

import pytest

from onceward.servers.shell import output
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
