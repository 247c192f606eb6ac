"""The docs server as its clients see it, alone and behind the gateway."""

import asyncio
import json
import shutil

import anyio
import jsonschema_rs
import official
import pytest
from documents import (
    call,
    client,
    comes_to_find,
    empty_hub,
    model_folder,
    pdf,
    sources,
    write,
)
from rig import ONCEWARD
from waiting import PATIENCE

FILES = {
    "billing.md": "---\ntags: [billing]\n---\n# Billing\n## Refunds\nA refund takes five days.\n",
    "pets/cats.txt": "Kittens sleep for most of the afternoon.",
    "shipping.html": "<title>Shipping</title><h1>Parcels</h1><p>Couriers leave at noon.",
    "manual.pdf": pdf("Unpack the kettle.", "Descale it with vinegar."),
    "中文.txt": "数据库连接失败时请检查网络。",
}


@pytest.fixture
def root(rig):
    return write(rig.home / "root", FILES)


@pytest.fixture
def hub(rig):
    with empty_hub() as (url, gate):
        rig.env |= {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(rig.home / "hub")}
        yield gate


@pytest.fixture
def cached_model(rig, hub, pytestconfig):
    folder = model_folder(pytestconfig)
    rig.env["HF_HUB_CACHE"] = str(folder.parents[2])
    hub.set()
    return folder


def test_each_format_is_found_with_its_place_and_changes_are_followed(rig, root):
    places = {
        "refunded": {"source": "billing.md", "heading": "Billing > Refunds", "tags": ["billing"]},
        "courier": {"source": "shipping.html", "heading": "Parcels", "title": "Shipping"},
        "vinegar": {"source": "manual.pdf", "page": 2},
        "网络": {"source": "中文.txt"},
    }

    async def scenario():
        async with client(rig, root, "--model", "none", mode="legacy") as peer:
            for query, place in places.items():
                answer = await call(peer, "query", query=query)
                assert [result["metadata"] for result in answer["results"]] == [place]
            assert answer["notices"] == ["Ranked by BM25 alone: there is no model."]
            assert "query_vector" not in answer

            write(root, {"new/deep/dogs.txt": "Puppies bark.", "pets/cats.txt": "Tigers prowl."})
            await comes_to_find(peer, "puppies kittens", ["new/deep/dogs.txt"])
            (root / "pets").rename(root / "zoo")
            shutil.rmtree(root / "new")
            await comes_to_find(peer, "tigers puppies", ["zoo/cats.txt"])

    asyncio.run(scenario())


def test_the_schemas_hold_their_examples_and_refuse_the_rest(rig, root):
    refused = [
        ("query", {}, "query"),
        ("query", {"query": ""}, "query"),
        ("query", {"query": "x" * 2001}, "2000"),
        ("query", {"query": "x", "top_k": 0}, "top_k"),
        ("query", {"query": "x", "top_k": 101}, "top_k"),
        ("query", {"query": "x", "top_k": "5"}, "top_k"),
        ("query", {"query": "x", "limit": 5}, "limit"),
        ("query", {"query": "x", "filters": {"a": {"$gt": 1}}}, "filters.a"),
        ("add_document", {"source": "a", "content": " \n"}, "no text"),
        ("add_document", {"source": "a", "content": "b", "metadata": {"page": 1}}, "metadata"),
        ("add_document", {"source": "billing.md", "content": "b"}, "is a file"),
        ("add_document", {"source": "a.html", "content": f"&#{'1' * 5000};"}, "cannot be parsed"),
        ("remove_document", {"source": "billing.md"}, "is a file"),
        ("list_documents", {"cursor": "页"}, "cursor"),
    ]

    async def scenario():
        async with client(rig, root, "--model", "none") as peer:
            tools = (await peer.list_tools()).tools
            reads = [tool.name for tool in tools if tool.annotations.read_only_hint]
            assert reads == ["query", "list_documents"] and len(tools) == 4
            for tool in tools:
                for example in tool.input_schema["examples"]:
                    await call(peer, tool.name, **example)
                for example in tool.output_schema["examples"]:
                    jsonschema_rs.validate(tool.output_schema, example)
            for name, arguments, cause in refused:
                result = await peer.call_tool(name, arguments)
                assert result.is_error and cause in result.content[0].text
                assert len(result.content[0].text) < 400
            assert (await call(peer, "list_documents"))["total"] == len(FILES)
            answer = await call(peer, "query", query="refund " * 285, top_k=1.0, debug=True)
            assert (sources(answer), answer["query_vector"]) == (["billing.md"], [])
            nested = f"---\na: {'[' * 280}{']' * 280}\n---\nwalrus"
            await call(peer, "add_document", source="nested.md", content=nested)
            assert sources(await call(peer, "query", query="walrus")) == ["nested.md"]

    asyncio.run(scenario())


def test_a_wait_shows_progress_can_be_cancelled_and_ends_in_bm25_without_a_model(rig, root, hub):
    async def scenario():
        steps = []
        async with client(rig, root) as peer:
            with anyio.fail_after(2 * PATIENCE), anyio.CancelScope() as waiting:

                async def on_progress(step, total, message):
                    steps.append(step)
                    if len(steps) > 1 and message == "Loading the model":
                        waiting.cancel()

                await peer.call_tool("query", {"query": "refund"}, progress_callback=on_progress)
            assert waiting.cancelled_caught and steps == sorted(set(steps))
            assert "still loading" in (await call(peer, "list_documents"))["notices"][0]
            hub.set()
            return await call(peer, "query", query="refund")

    answer = asyncio.run(scenario())
    assert (sources(answer), answer["ranking"]) == (["billing.md"], "bm25")
    assert ["could not be loaded" in notice for notice in answer["notices"]] == [True, True, False]


def test_behind_the_gateway_the_first_query_finds_by_meaning_with_the_fallback(
    rig, root, cached_model
):
    hub = ", ".join(f"{name} = {json.dumps(value)}" for name, value in rig.env.items())
    table = f'builtin = "docs"\nroot = {json.dumps(str(root))}\nprefix = ""\nenv = {{ {hub} }}'
    rig.config.write_text(f"[servers.docs]\n{table}\n")

    async def scenario():
        async with official.client(rig, [*ONCEWARD, "serve"]) as peer:
            answer = await call(peer, "query", query="drowsy feline", debug=True)
            assert (sources(answer)[0], answer["ranking"]) == ("pets/cats.txt", "hybrid")
            assert answer["notices"][1] == "Xenova/all-MiniLM-L6-v2 is used instead."
            assert len(answer["query_vector"]) == 384

            answer = await call(peer, "query", query="网络")
            assert (sources(answer), answer["ranking"]) == (["中文.txt"], "bm25")
            assert "does not read Chinese" in answer["notices"][-1]

            await call(peer, "add_document", source="cars", content="Sedans need petrol.")
            assert sources(await call(peer, "query", query="automobile fuel", top_k=1)) == ["cars"]
            answer = await call(peer, "query", query="automobile", filters={"tags": "billing"})
            assert sources(answer) == ["billing.md"]
            await call(peer, "remove_document", source="cars")
            assert "cars" not in sources(await call(peer, "query", query="automobile fuel"))

    asyncio.run(scenario())
    assert [entry["state"] for entry in rig.operations(tool="add_document")] == ["succeeded"]


def test_a_mistaken_model_is_a_usage_error(rig, root):
    done = rig.cli("server", "docs", "--root", str(root), "--model", "./no-such-folder")
    assert done.returncode == 2 and "'./no-such-folder' is not a folder" in done.stderr
