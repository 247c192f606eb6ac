"""A Flask service, with schema files. Run it with: flask --app stock run --port 8002"""

from pathlib import Path

from flask import Flask

from onceward.packets import Service

SCHEMAS = Path(__file__).parent / "schemas"

app = Flask(__name__)
service = Service(app, "stock")
shelves = {"lamp": 3}


@service.route(
    "count",
    input=SCHEMAS / "stock_count_input.json",
    output=SCHEMAS / "stock_count_output.json",
    effect="read",
)
def count(payload, packet):
    """Says how many of an item are in stock."""
    return {"count": shelves.get(payload["item"], 0)}
