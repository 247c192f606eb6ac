"""A decorated service, on the framework that FRAMEWORK names. It records each effect."""

import json
import os
import time
from pathlib import Path

from pydantic import BaseModel, field_validator

from onceward.packets import Refusal, Service

HOME = Path(os.environ["HOME"])

if os.environ["FRAMEWORK"] == "flask":
    from flask import Flask

    app = Flask(__name__)
else:
    from fastapi import FastAPI

    app = FastAPI()

service = Service(app, "shop", is_healthy=lambda: not (HOME / "sick.mark").exists())


class Line(BaseModel):
    count: int


class Order(BaseModel):
    ref: str
    lines: list[Line] = []
    fault: str = ""

    @field_validator("ref")
    @classmethod
    def is_lower_case(cls, ref):
        if ref != ref.lower():
            raise ValueError("must be in lower case")
        return ref


class Placed(BaseModel):
    ref: str


class Stored(Placed):
    secret: str


@service.route("order", input=Order, output=Placed)
def order(payload, packet):
    """Places an order."""
    with (HOME / "events.jsonl").open("a") as journal:
        journal.write(json.dumps({"kind": "effect", "ref": payload.ref, **vars(packet)}) + "\n")
    match payload.fault:
        case "raise":
            raise RuntimeError("the password is hunter2")
        case "refuse":
            raise Refusal("SOLD_OUT", "There are none left", {"left": 0})
        case "block":
            raise Refusal("CARD_BLOCKED", "The bank said no", status=403)
        case "busy":
            raise Refusal("OVERLOADED", "Come back later")
        case "garble":
            raise Refusal("SOLD_OUT", "There are none left", {"left": object()})
        case "subclass":
            return Stored(ref=payload.ref, secret="hunter2")
        case "die":
            os._exit(9)
        case "hang":
            time.sleep(60)
        case "wrong":
            return {"ref": 7}
    return {"ref": payload.ref, "secret": "not in the model"}


DRAFT_4 = {
    "$schema": "http://json-schema.org/draft-04/schema#",
    "type": "object",
    "properties": {"n": {"$ref": "#/definitions/positive"}},
    "definitions": {"positive": {"type": "number", "minimum": 0, "exclusiveMinimum": True}},
    "required": ["n"],
}


@service.route("double", input=DRAFT_4, output={"type": "array"}, effect="read")
def double(payload, packet):
    if payload["n"] == 13:
        raise RuntimeError("unlucky")
    return [payload["n"]] * 2
