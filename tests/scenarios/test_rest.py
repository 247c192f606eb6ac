"""REST APIs from an OpenAPI document, against an HTTP server that notes every request."""

import http.server
import json
import threading
import time
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest
import yaml
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from rig import code, free_port, operation, words

from onceward.upstream.rest import document, requests

TEXT = {"type": "string"}
ID = {"name": "id", "in": "path", "required": True, "schema": TEXT}
ORDER = {"$ref": "#/components/schemas/Order"}
SPEC = {
    "openapi": "3.0.3",
    "paths": {
        "/orders": {
            "post": {
                "operationId": "createOrder",
                "requestBody": {"content": {"application/json": {"schema": ORDER}}},
            }
        },
        "/orders/{id}": {
            "parameters": [ID],
            "get": {
                "operationId": "getOrder",
                "parameters": [
                    {"name": "q", "in": "query", "schema": TEXT},
                    {"name": "X-Note", "in": "header", "schema": TEXT},
                ],
            },
            "delete": {"operationId": "dropOrder"},
        },
    },
    "components": {
        "schemas": {
            "Order": {
                "type": "object",
                "required": ["id", "item"],
                "properties": {
                    "id": {"type": "string", "readOnly": True},
                    "item": {"type": "string", "nullable": True},
                    "count": {"type": "integer", "minimum": 0, "exclusiveMinimum": True},
                    "parts": {"type": "array", "items": ORDER},
                },
            }
        }
    },
}
TEA = {"body": {"item": "tea"}}


class Shop(http.server.ThreadingHTTPServer):
    """Gives `replies` in turn, and then 200. A reply is a status, its headers and its body."""

    def __init__(self, rig):
        super().__init__(("127.0.0.1", 0), Handler)
        self.rig, self.seen, self.replies = rig, [], []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def client(self, more="", spec=SPEC, url=True):
        (self.rig.home / "shop.json").write_text(json.dumps(spec))
        address = f'url = "{self.url if url is True else url}"\n' if url else ""
        table = f'[servers.shop]\nopenapi = "shop.json"\nprefix = ""\n{address}'
        self.rig.config.write_text(table + more)
        return self.rig.stdio()


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.path, self.headers, self.body, time.time()))
        reply = self.server.replies.pop(0) if self.server.replies else (200, {}, b'{\n"id": "o1"}')
        if reply == "hang up":
            self.close_connection = True
            return
        self.send_response(reply[0])
        for name, value in {"Content-Type": "application/json", **reply[1]}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", len(reply[2]))
        self.end_headers()
        self.wfile.write(reply[2])

    do_GET = do_DELETE = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def shop(rig):
    with Shop(rig) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def endpoint(operation, path="/a", version="3.1.0", method="post", **top):
    spec = {"swagger" if version == "2.0" else "openapi": version, **top}
    spec["paths"] = {path: {method: {"operationId": "a", **operation}}}
    api = document.read(json.dumps(spec).encode(), None, ())
    return api.endpoints.get("a") or next(iter(api.skipped.values()))


@pytest.mark.parametrize("reply", [(504, {}, b""), (500, {}, b"Oops"), "hang up"], ids=str)
def test_a_5xx_or_a_cut_connection_is_not_a_no(shop, reply):
    client, shop.replies = shop.client(), [reply]
    assert [code(client.call("createOrder", TEA)) for _ in range(2)] == ["OUTCOME_UNKNOWN"] * 2
    assert len(shop.seen) == 1


def test_an_api_that_deduplicates_is_asked_again_under_one_key(shop):
    client, shop.replies = shop.client('key_header = "Idempotency-Key"'), [(504, {}, b"")]
    result = client.call("createOrder", TEA)
    assert result["structuredContent"] == {"id": "o1"}
    sent = [(path, headers["Idempotency-Key"], body) for _, path, headers, body, _ in shop.seen]
    assert sent == [("/orders", operation(result)["id"], shop.seen[0][3])] * 2
    assert json.loads(shop.seen[0][3]) == TEA["body"]


def test_a_write_that_first_went_without_a_key_is_not_resent_with_one(shop):
    shop.replies = [(504, {}, b"")]
    shop.client().call("createOrder", TEA, key="k")
    client = shop.client('key_header = "Idempotency-Key"')
    assert code(client.call("createOrder", TEA, key="k")) == "OUTCOME_UNKNOWN"
    assert len(shop.seen) == 1


def test_only_the_engine_repeats_a_delete(shop):
    client = shop.client('[servers.shop.tools.dropOrder]\neffect = "write"')
    client.call("getOrder", {"id": "1"})  # The library repeats only on a connection that it kept.
    shop.replies = ["hang up"]
    assert code(client.call("dropOrder", {"id": "1"})) == "OUTCOME_UNKNOWN"
    assert [each[0] for each in shop.seen] == ["GET", "DELETE"]
    client, shop.replies = shop.client(), ["hang up", (204, {}, b"")]
    assert words(client.call("dropOrder", {"id": "2"})) == "HTTP 204 No Content"


def test_a_connection_that_fails_is_not_sent(rig, shop):
    client = shop.client(url=f"http://127.0.0.1:{free_port()}")
    assert code(client.call("createOrder", TEA)) == "SERVER_UNAVAILABLE"
    assert rig.operations()[0]["state"] == "aborted"


def test_retry_after_is_waited_for_unless_that_would_pass_the_deadline(shop):
    client, shop.replies = shop.client('deadline = "30s"'), [(429, {"Retry-After": "1"}, b"")]
    assert code(client.call("createOrder", TEA)) is None
    assert shop.seen[1][4] - shop.seen[0][4] >= 1
    shop.replies = [(429, {"Retry-After": "3600"}, b"")]
    refused = client.call("createOrder", TEA)
    assert operation(refused)["state"] == "aborted" and "Retry after 3600 s" in words(refused)
    assert len(shop.seen) == 3


def test_a_4xx_is_an_error_that_a_model_can_read_without_the_credentials(shop):
    client = shop.client('headers = { Authorization = "Bearer sesame-1234" }')
    shop.replies = [(422, {}, b'{"message": "No tea for sesame-1234"}')]
    result = client.call("createOrder", TEA)
    assert (result["isError"], operation(result)["state"]) == (True, "failed")
    assert words(result).startswith("HTTP 422") and "No tea for [redacted]" in words(result)
    assert shop.seen[0][2]["Authorization"] == "Bearer sesame-1234"


def test_a_redirect_never_sends_a_write_again(shop):
    client, shop.replies = shop.client(), [(307, {"Location": "/elsewhere"}, b"")]
    assert operation(client.call("createOrder", TEA))["state"] == "aborted"
    assert len(shop.seen) == 1


def test_each_kind_of_response_reaches_the_caller(shop):
    client = shop.client()
    shop.replies = [
        (200, {}, b"[1.10]"),
        (200, {"Content-Type": "text/plain; charset=latin-1"}, b"caf\xe9"),
        (200, {}, b"not json"),
        (200, {"Content-Type": "image/png"}, b"\x89PNG"),
    ]
    listed, text, broken, image = (client.call("getOrder", {"id": "1"}) for _ in range(4))
    assert (listed["structuredContent"], words(listed)) == ({"result": [1.1]}, "[1.10]")
    assert (words(text), words(broken)) == ("café", "not json")
    assert image["content"][0]["resource"]["blob"] == "iVBORw=="


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"id": ".."}, 'cannot be empty, "." or ".."'),
        ({"id": ""}, 'cannot be empty, "." or ".."'),
        ({"id": "1", "X-Note": "a\r\nHost: other"}, "cannot hold a line break"),
        ({"id": "1", "qq": "a"}, "The nearest is `q`"),
        ({}, "`id` is missing"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_sent(shop, arguments, cause):
    assert cause in words(shop.client().call("getOrder", arguments)) and not shop.seen


def test_an_argument_stays_in_its_place_on_the_wire(shop):
    client = shop.client(url=f"{shop.url}/v1/?tenant=a")
    client.call("getOrder", {"id": "../admin?x=1", "q": "a&b=c#d %2F"})
    assert shop.seen[0][1] == "/v1/orders/..%2Fadmin%3Fx%3D1?tenant=a&q=a%26b%3Dc%23d%20%252F"


@seed(1)
@settings(max_examples=200, deadline=None, database=None)
@given(st.text().filter(lambda text: text not in ("", ".", "..")), st.text())
def test_any_text_comes_out_of_the_url_as_it_went_in(in_path, in_query):
    look = document.read(json.dumps(SPEC).encode(), None, ()).endpoints["getOrder"]
    request = requests.build(look, {"id": in_path, "q": in_query})
    url = urlsplit(f"http://127.0.0.1{request.path}?{request.query}")
    assert [unquote(part) for part in url.path.split("/")] == ["", "orders", in_path]
    assert parse_qsl(url.query, keep_blank_values=True) == [("q", in_query)]


@pytest.mark.parametrize(
    ("written", "value", "expected"),
    [
        ({}, ["a", "b,c"], "/a?p=a&p=b%2Cc"),
        ({"explode": False}, ["a", "b,c"], "/a?p=a,b%2Cc"),
        ({"style": "pipeDelimited"}, [1, True], "/a?p=1%7Ctrue"),
        ({"style": "deepObject"}, {"x": {"y": 1}}, "/a?p%5Bx%5D%5By%5D=1"),
        ({"schema": {"properties": {"x": {}}}}, {"x": 1}, "/a?x=1"),
        ({"content": {"application/json": {}}}, {"x": 1}, "/a?p=%7B%22x%22%3A1%7D"),
        ({"in": "path"}, ["a", "b"], "/a/a,b?"),
        ({"in": "path", "style": "label", "explode": True}, ["a", "b"], "/a/.a.b?"),
        ({"in": "path", "style": "matrix", "explode": True}, ["a", "b"], "/a/;p=a;p=b?"),
    ],
)
def test_each_style_of_parameter(written, value, expected):
    path = "/a/{p}" if written.get("in") == "path" else "/a"
    made = endpoint({"parameters": [{"name": "p", "in": "query", **written}]}, path)
    request = requests.build(made, {"p": value})
    assert f"{request.path}?{request.query}" == expected


def test_an_object_cannot_pass_its_members_off_as_other_parameters():
    made = endpoint({"parameters": [{"name": "filter", "in": "query", "schema": {}}]})
    with pytest.raises(requests.BadArguments, match="no member `sudo`"):
        requests.build(made, {"filter": {"sudo": "root"}})


def test_a_form_in_either_version():
    form = {"content": {document.FORM: {"schema": {"type": "object"}}}}
    fields = [{"name": name, "in": "formData", "type": "string"} for name in ("a", "b")]
    for made in (endpoint({"requestBody": form}), endpoint({"parameters": fields}, version="2.0")):
        request = requests.build(made, {"body": {"a": "x&y", "b": {"c": [1, 2]}}})
        assert request.body == b"a=x%26y&b%5Bc%5D=1&b%5Bc%5D=2"
        assert request.headers == {"Content-Type": document.FORM}


def test_a_tools_schema_stands_by_itself_and_allow_picks_the_tools(shop):
    client = shop.client('allow = ["createOrder"]\nvalidate = true')
    tools = client.request("tools/list")["tools"]
    assert [tool["name"] for tool in tools] == ["createOrder", "onceward_operation"]
    assert tools[0]["inputSchema"]["properties"]["body"]["required"] == ["item"]
    nested = {"body": {"item": None, "parts": [{"item": "a", "count": 0}]}}
    assert "$.body.parts[0].count" in words(client.call("createOrder", nested))
    nested["body"]["parts"][0]["count"] = 1
    assert code(client.call("createOrder", nested)) is None


def test_what_cannot_be_expressed_is_skipped_with_its_reason_and_nothing_is_fetched(rig, shop):
    def body(kind, schema):
        return {"post": {"requestBody": {"content": {kind: {"schema": schema}}}}}

    paths = {
        "/far": body("application/json", {"items": {"$ref": f"{shop.url}/schema.json"}}),
        "/file": body("application/json", {"$ref": "onceward.toml"}),
        "/upload": body("multipart/form-data", {}),
        "/gone": body("application/json", {"$ref": "#/nowhere"}),
        "/loop": {"$ref": "#/paths/~1loop"},
        "/odd/{id}": {"get": {}},
        "/broken": {"get": {"parameters": 5}},
        "/fine": {"get": {}},
    }
    tools = shop.client(spec={**SPEC, "paths": paths}).request("tools/list")["tools"]
    assert tools[0]["name"] == "get_fine" and len(tools) == 2 and not shop.seen
    said = " ".join(rig.cli("doctor", "--config", str(rig.config)).stdout.split())
    for reason in ("outside the document", "not JSON or a form", "missing", "loop", "malformed"):
        assert reason in said and reason in rig.stderr()


def test_a_document_in_yaml_from_a_url_gives_the_address_and_gets_no_credentials(rig, shop):
    spec = {**SPEC, "servers": [{"url": "/{v}", "variables": {"v": {"default": "v2"}}}]}
    shop.replies = [(200, {}, yaml.safe_dump(spec).encode())]
    table = f'openapi = "{shop.url}/api.yaml"\nheaders = {{ X-Token = "sesame" }}'
    rig.config.write_text(f"[servers.shop]\n{table}")
    rig.stdio().call("shop__getOrder", {"id": "1"})
    seen = [(path, headers["X-Token"]) for _, path, headers, *_ in shop.seen]
    assert seen == [("/api.yaml", None), ("/v2/orders/1", "sesame")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot be read: No such file"),
        ('{"openapi": ', "is not valid JSON"),
        ("a: [", "cannot be read at line"),
        ('{"openapi": "4.0", "paths": {}}', "is not an OpenAPI 3.0, 3.1 or Swagger 2 document"),
        (json.dumps(SPEC), "needs a `url`"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_document_is_named(rig, text, cause):
    if text:
        (rig.home / "shop.json").write_text(text)
    rig.config.write_text('[servers.shop]\nopenapi = "shop.json"')
    assert cause in words(rig.stdio().call("shop__getOrder", {"id": "1"}))


def test_configured_headers_are_kept_beside_an_operations_own(shop):
    lang = {"name": "lang", "in": "cookie", "schema": TEXT}
    spec = {**SPEC, "paths": {"/a": {"get": {"operationId": "a", "parameters": [lang]}}}}
    client = shop.client('headers = { cookie = "session=1", accept = "application/v2+json" }', spec)
    client.call("a", {"lang": "en"})
    sent = shop.seen[0][2]
    assert (sent.get_all("Cookie"), sent["Accept"]) == (
        ["session=1; lang=en"],
        "application/v2+json",
    )
