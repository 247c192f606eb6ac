"""What a route takes or gives: a Pydantic model, a JSON Schema, or a file that holds one."""

import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

from msgspec import Raw

from onceward.core import contract, envelope, schemas
from onceward.core.schemas import Fault, step
from onceward.core.text import one_line
from onceward.protocol.rawjson import encode, plain


class Schema:
    def __init__(self, schema: Mapping[str, Any]) -> None:
        self.schema = Raw(encode(schema))

    def load(self, payload: Raw) -> tuple[Any, list[Fault]]:
        """A payload that fits the schema, as the route takes it."""
        return plain(payload), []

    def dump(self, result: Any) -> tuple[Raw, list[Fault]]:
        is_model = hasattr(result, "model_dump_json")
        body = result.model_dump_json(by_alias=True) if is_model else encode(result)
        return self._checked(Raw(body))

    def _checked(self, payload: Raw) -> tuple[Raw, list[Fault]]:
        if not envelope.is_given(payload):
            return payload, [Fault("$.payload", "is required")]
        return payload, contract.payload_faults(self.schema, payload)


class Model(Schema):
    """A model's own validators may refuse more than its schema can say."""

    def __init__(self, model: Any, side: Literal["input", "output"]) -> None:
        import pydantic

        mode = "validation" if side == "input" else "serialization"
        super().__init__(model.model_json_schema(mode=mode))
        self._adapter = pydantic.TypeAdapter(model)

    def load(self, payload: Raw) -> tuple[Any, list[Fault]]:
        return self._validate(self._adapter.validate_json, bytes(payload))

    def dump(self, result: Any) -> tuple[Raw, list[Fault]]:
        """A field that the model does not name is not sent, even if a subclass adds it."""
        validate = partial(self._adapter.validate_python, from_attributes=True)
        model, faults = self._validate(validate, result)
        if faults:
            return Raw(), faults
        return self._checked(Raw(self._adapter.dump_json(model, by_alias=True)))

    def _validate(self, validate: Any, value: Any) -> tuple[Any, list[Fault]]:
        import pydantic

        try:
            return validate(value), []
        except pydantic.ValidationError as invalid:
            return None, [
                Fault("$.payload" + "".join(map(step, error["loc"])), one_line(error["msg"]))
                for error in invalid.errors()
            ]


def shape_of(given: Any, side: Literal["input", "output"]) -> Schema:
    shape = Model(given, side) if hasattr(given, "model_json_schema") else schema_of(given, side)
    kinds = plain(shape.schema).get("type", "object")
    if side == "input" and "object" not in ([kinds] if isinstance(kinds, str) else kinds):
        raise ValueError(f"A packet's payload is an object, but the input schema wants {kinds}")
    return shape


def schema_of(given: Any, name: str) -> Schema:
    """`given` is a JSON Schema or its path. `name` is what to call it in an error."""
    is_file = isinstance(given, str | os.PathLike)
    schema = _read(Path(given)) if is_file else given
    name = str(given) if is_file else name
    if not isinstance(schema, Mapping):
        raise TypeError(f"The schema {name} must be a JSON object, not {type(schema).__name__}")
    try:
        schemas.compile_schema(encode(schema))
    except ValueError as fault:
        raise ValueError(f"The schema {name} is unusable: {fault}") from None
    return Schema(schema)


def _read(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as fault:
        raise ValueError(f"{file} is not JSON: {fault}") from None
