"""The grammar of a plan file, as data. It drives the reader and yields the JSON Schema."""

import re
from typing import Any

from onceward.config import schema, values
from onceward.config.errors import Invalid, Place, nearest
from onceward.config.kinds import Either, Kind, ListOf, MapOf, Setting, Table, Value, parse
from onceward.core.expressions import Condition, Template, is_json
from onceward.plans.model import Input, Step, Undo

TYPES = ("string", "integer", "number", "boolean", "array", "object")
_ID = "[A-Za-z0-9_-]{1,64}"
_NEVER_EMPTY = (
    "when",
    "approve",
    "approvers",
    "expect",
    "until",
    "needs",
    "for_each",
)  # Too risky to guess.


def _id(value: Any) -> str:
    if type(value) not in (str, int) or not re.fullmatch(_ID, str(value)):
        raise ValueError
    return str(value)


def _condition(value: Any) -> Condition:
    source = values.WORD.parse(value).strip()
    braced = re.fullmatch(r"(?s)\{\{(.*)\}\}", source)  # As other workflow files have it.
    return Condition(braced[1] if braced else source)


def _arguments(value: Any) -> Template:
    if not isinstance(value, dict) and not (isinstance(value, str) and value.startswith("{{")):
        raise ValueError
    return Template(value)


def _items(value: Any) -> Template:
    return Template(value if isinstance(value, list) else f"{{{{ {_condition(value).source} }}}}")


def _json(value: Any) -> Any:
    if not is_json(value):
        raise ValueError
    return value


ID = Value(
    'up to 64 letters, digits, "_" and "-"',
    {"type": ["string", "integer"], "pattern": f"^{_ID}$"},
    _id,
)
TEXT = Value("text", {"type": "string"}, values.WORD.parse)
ANY = Value("a JSON value", {}, _json)
CONDITION = Value("a CEL condition", {"type": ["string", "boolean"]}, _condition)
ARGUMENTS = Value("a mapping of arguments", {"type": ["object", "string"]}, _arguments)
LOCK = Value("a lock's name", {"type": "string"}, lambda v: Template(values.PATH.parse(v)))


def _approval(value: Any) -> Condition | bool:
    if isinstance(value, str) and value.lower() in ("yes", "no", "on", "off"):
        raise ValueError
    return value if isinstance(value, bool) else _condition(value)


def _own_rule(value: Any) -> Undo | None:
    if not isinstance(value, bool):
        raise ValueError
    return Undo() if value else None


ITEMS = Value("a list, or a CEL expression that gives one", {"type": ["string", "array"]}, _items)
OWN_RULE = Value("a mapping, or true for the tool's own rule", {"type": "boolean"}, _own_rule)
INPUT = Table(
    {
        "type": Setting(values.choice(*TYPES), "Its JSON type."),
        "description": Setting(TEXT, "What it is for."),
        "default": Setting(ANY, "Makes it optional."),
        "enum": Setting(ListOf(ANY), "The values that it may have."),
        "secret": Setting(values.BOOLEAN, "Keeps it out of the ledger."),
    },
    Input,
)
UNDO = Table(
    {
        "tool": Setting(values.NAME, "The tool that takes the step back.", required=True),
        "arguments": Setting(ARGUMENTS, "Its arguments, which may read the step's `result`."),
        "when": Setting(CONDITION, "False means that there is nothing to undo."),
    },
    Undo,
)
STEP = Table(
    {
        "id": Setting(ID, "Its name in this plan.", required=True),
        "tool": Setting(values.NAME, "A name from `onceward tools`."),
        "sleep": Setting(values.TIME_LIMIT, "In place of a tool: how long to wait."),
        "for_each": Setting(ITEMS, "Makes the call for each `item`, in order."),
        "description": Setting(TEXT, "What it is for."),
        "arguments": Setting(ARGUMENTS, "The tool's arguments, which may hold `{{ … }}`."),
        "needs": Setting(ListOf(ID, or_one=True), "Steps to follow. By default the one before."),
        "when": Setting(CONDITION, "False skips the step."),
        "expect": Setting(CONDITION, "A condition on its `result`. False fails the step."),
        "undo": Setting(Either(OWN_RULE, UNDO), "Takes the step back if the run fails."),
        "deadline": Setting(values.TIME_LIMIT, "How long the step may take."),
        "approve": Setting(
            Value("true, false or a CEL condition", CONDITION.json_schema, _approval),
            "Makes the step wait for a person.",
        ),
        "approvers": Setting(schema.APPROVERS, "Who may decide the step, beside its tool's rule."),
        "until": Setting(CONDITION, "Calls a read tool again until this holds of its `result`."),
        "every": Setting(values.TIME_LIMIT, "The pause between those calls."),
    },
    Step,
)
PLAN = Table(
    {
        "$schema": Setting(TEXT, "For editors."),
        "name": Setting(values.NAME, "The plan's name.", required=True),
        "description": Setting(TEXT, "What it does."),
        "inputs": Setting(MapOf(ID, INPUT), "What a run is given, by name."),
        "locks": Setting(ListOf(LOCK, or_one=True), "Held for the whole run."),
        "steps": Setting(ListOf(STEP), "The steps.", required=True),
    }
)


def read(kind: Kind, value: Any, place: Place, faults: list[Invalid]) -> Any:
    """Goes on past a fault, and gives None for the part that has it."""
    try:
        match kind:
            case Value():
                return parse(kind, value, place)
            case Either():
                chosen = kind.nested if isinstance(value, list | dict) else kind.plain
                return read(chosen, value, place, faults)
            case ListOf() if isinstance(value, list | tuple):
                return tuple(read(kind.item, v, (*place, i), faults) for i, v in enumerate(value))
            case ListOf(or_one=True):
                return (read(kind.item, value, place, faults),)
            case MapOf() if isinstance(value, dict):
                return {
                    parse(kind.key, key, (*place, key)): read(
                        kind.value, {} if item is None else item, (*place, key), faults
                    )
                    for key, item in value.items()
                }
            case Table() if isinstance(value, dict):
                return _read_table(kind, value, place, faults)
        raise Invalid(place, f"expected a {'list' if isinstance(kind, ListOf) else 'mapping'}")
    except Invalid as fault:
        faults.append(fault)
        return None


def _read_table(kind: Table, given: dict[Any, Any], place: Place, faults: list[Invalid]) -> Any:
    fields = {}
    for name, value in given.items():
        if name not in kind.settings:
            hint = f"the nearest valid name here is `{nearest(str(name), kind.settings)}`"
            faults.append(Invalid((*place, str(name)), f"unknown field; {hint}"))
        elif value is not None:
            fields[name] = read(kind.settings[name].kind, value, (*place, name), faults)
        elif name == "default":
            fields[name] = None
        elif name in _NEVER_EMPTY:
            faults.append(Invalid((*place, name), "it is empty: give it a value, or remove it"))
    for name, setting in kind.settings.items():
        if setting.required and name not in fields:
            faults.append(Invalid(place, f"`{name}` is missing"))
    try:
        return kind.build(**{n: v for n, v in fields.items() if v is not None or n == "default"})
    except ValueError as fault:
        raise Invalid(place, str(fault)) from None


def json_schema() -> dict[str, Any]:
    dialect = "https://json-schema.org/draft/2020-12/schema"
    plan = schema_of(PLAN)
    plan["properties"]["steps"]["items"]["anyOf"] = [
        {"required": ["tool"]},
        {"required": ["sleep"]},
    ]
    return {"$schema": dialect, "title": "Onceward plan", **plan}


def schema_of(kind: Kind) -> dict[str, Any]:
    match kind:
        case Value():
            return dict(kind.json_schema)
        case Either():
            return {"anyOf": [schema_of(kind.plain), schema_of(kind.nested)]}
        case ListOf():
            many = {"type": "array", "items": schema_of(kind.item)}
            return {"anyOf": [many, schema_of(kind.item)]} if kind.or_one else many
        case MapOf():
            item = {"anyOf": [schema_of(kind.value), {"type": "null"}]}
            return {"type": "object", "additionalProperties": item}
        case Table():
            return {
                "type": "object",
                "properties": {
                    name: {"description": setting.about, **schema_of(setting.kind)}
                    for name, setting in kind.settings.items()
                },
                "required": [name for name, setting in kind.settings.items() if setting.required],
                "additionalProperties": False,
            }
