"""Durations, sizes and rates as people write them. Each parser gives None for anything else."""

import re

from onceward.core.policy import Rate

_NUMBER = r"(?:[0-9]{1,18}(?:\.[0-9]+)?|\.[0-9]+)"
_SECONDS = {
    name: seconds
    for names, seconds in [
        ("ms msec millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1.0),
        ("m min mins minute minutes", 60.0),
        ("h hr hrs hour hours", 3600.0),
        ("d day days", 86400.0),
        ("w week weeks", 604800.0),
    ]
    for name in names.split()
}
_CENTURY = 36500 * 86400.0  # Timers overflow on much more.


def duration(value: object) -> float | None:
    """Seconds, from `30`, `"30 s"` or `"1m30s"`."""
    text = _text(value)
    if re.fullmatch(_NUMBER, text):
        text += "s"
    part = rf"({_NUMBER})\s*([a-z]+)\s*"
    if not re.fullmatch(f"(?:{part})+", text):
        return None
    parts = re.findall(part, text)
    if any(unit not in _SECONDS for _, unit in parts):
        return None
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    return seconds if seconds <= _CENTURY else None


def size(value: object) -> int | None:
    """Bytes, from `4096`, `"500 MB"` or `"2GiB"`. A bare `"2G"` is binary."""
    found = re.fullmatch(rf"({_NUMBER})\s*(?:([kmgt])(i?b?)|b|bytes)?", _text(value))
    if not found:
        return None
    number, scale, suffix = found.groups()
    base = 1000 if suffix == "b" else 1024
    count = float(number) * base ** (" kmgt".index(scale or " "))
    return round(count) if 1 <= count < 2**63 and (scale or count.is_integer()) else None


def rate(value: object) -> Rate | None:
    """From `"10/s"` or `"5/30s"`."""
    found = re.fullmatch(r"([0-9]{1,9})\s*(?:/|per)\s*(.+)", _text(value))
    if not found:
        return None
    calls, per = int(found[1]), _SECONDS.get(found[2]) or duration(found[2])
    return Rate(calls, per) if calls and per else None


def _text(value: object) -> str:
    if isinstance(value, str):
        return value.strip().lower()
    return str(value) if isinstance(value, int | float) and abs(value) < 1e18 else ""
