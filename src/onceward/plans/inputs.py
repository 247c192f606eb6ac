"""The values that a run is given. No message quotes one, because any may be a secret."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import UNSET

from onceward.config.errors import Invalid, nearest
from onceward.config.kinds import parse
from onceward.core.expressions import ExpressionError
from onceward.core.text import MASK
from onceward.plans import shape
from onceward.plans.model import Input, Plan
from onceward.protocol.rawjson import canonical, encode

_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list, tuple),
    "object": (dict,),
}


def mismatch(declared: Input, value: Any) -> str | None:
    kind = "string" if declared.secret else declared.type
    if kind and type(value) not in _TYPES[kind]:
        return f"expected a value of type {kind}"
    if declared.enum is not None and canonical(value) not in map(canonical, declared.enum):
        return f"expected one of {encode(declared.enum).decode()}"
    return None


def from_text(plan: Plan, given: Mapping[str, str]) -> dict[str, Any]:
    """Text stays text, unless the input's type or its default says otherwise."""

    def convert(declared: Input, text: str) -> Any:
        example = declared.enum[0] if declared.enum else declared.default
        is_untyped = declared.type is None and (example is UNSET or isinstance(example, str | None))
        try:
            return text if is_untyped or declared.type == "string" else msgspec.json.decode(text)
        except ValueError:
            return text  # The type check reports it later.

    return {name: convert(plan.inputs.get(name, Input()), text) for name, text in given.items()}


def bind(plan: Plan, given: Mapping[str, Any]) -> tuple[dict[str, Any], list[Invalid]]:
    """Every input's value, with the defaults filled in."""
    values, faults = {}, []
    for name in (name for name in given if name not in plan.inputs):
        hint = f"; the nearest is `{nearest(name, plan.inputs)}`" if plan.inputs else ""
        faults.append(Invalid(("inputs", name), f"the plan has no such input{hint}"))
    for name, declared in plan.inputs.items():
        place = ("inputs", name)
        try:
            if (value := given.get(name, declared.default)) is UNSET:
                raise Invalid(place, "no value was given for it")
            values[name] = parse(shape.ANY, value, place)
            if name in given and (cause := mismatch(declared, value)):
                raise Invalid(place, cause)
        except Invalid as fault:
            faults.append(fault)
    return values, faults


def lock_names(plan: Plan, values: Mapping[str, Any]) -> tuple[list[str], list[Invalid]]:
    """The run's lock names, spelled like a tool's own `locks` so that equal names conflict."""
    names, faults = [], []
    for index, template in enumerate(plan.locks):
        try:
            rendered = template.render({"inputs": values})
        except ExpressionError as fault:
            faults.append(Invalid(("locks", index), str(fault)))
            continue
        for part in rendered if isinstance(rendered, list) else [rendered]:
            names.append(part if isinstance(part, str) else canonical(part).decode())
    return list(dict.fromkeys(names)), faults


def masked(plan: Plan, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: MASK if plan.inputs[name].secret else value for name, value in values.items()}


def json_schema(plan: Plan) -> dict[str, Any]:
    def describe(declared: Input) -> dict[str, Any]:
        kind = "string" if declared.secret else declared.type
        given = {"type": kind, "description": declared.description, "enum": declared.enum}
        default = {} if declared.default is UNSET else {"default": declared.default}
        return {name: value for name, value in given.items() if value} | default

    return {
        "type": "object",
        "properties": {name: describe(declared) for name, declared in plan.inputs.items()},
        "required": [name for name, one in plan.inputs.items() if one.default is UNSET],
        "additionalProperties": False,
    }
