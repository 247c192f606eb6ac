"""Drives the official Python client. It is slow to import, so only tests that use it pay."""

from types import SimpleNamespace


def client(rig, server, **options):
    """`server` is a URL, or a command as a list."""
    from mcp import Client, StdioServerParameters
    from mcp.client.sse import sse_client

    if isinstance(server, list):
        where = {"env": rig.environment(), "cwd": rig.home}
        server = StdioServerParameters(command=server[0], args=server[1:], **where)
    elif server.endswith("/sse"):
        server = sse_client(server)
    return Client(server, **options)


def callbacks():
    from mcp import types

    async def elicit(context, params):
        return types.ElicitResult(action="accept", content={"name": "Ada"})

    async def sample(context, params):
        content = types.TextContent(type="text", text="sampled")
        return types.CreateMessageResult(role="assistant", content=content, model="m")

    async def roots(context):
        return types.ListRootsResult(roots=[types.Root(uri="file:///notes")])

    return {
        "elicitation_callback": elicit,
        "sampling_callback": sample,
        "list_roots_callback": roots,
    }


async def tour(rig, server, mode="auto"):
    """Uses each feature of a witness once. The client checks every answer against its models."""
    progress = []

    async def on_progress(step, total, message):
        progress.append(step)

    async with client(rig, server, mode=mode, read_timeout_seconds=15, **callbacks()) as peer:
        page = await peer.list_tools()
        names = [tool.name for tool in page.tools]
        while page.next_cursor is not None:
            page = await peer.list_tools(cursor=page.next_cursor)
            names += [tool.name for tool in page.tools]
        assert {"echo", "pay", "route"} <= set(names)

        paid = await peer.call_tool("pay", {"ref": "paid"}, progress_callback=on_progress)
        assert paid.content[0].text == "paid paid"
        await peer.call_tool("route", {"ref": "routed", "region": "Zürich"})
        replies = {"sampling": "sampled", "roots": "notes"}
        if peer.protocol_version >= "2025-06-18":
            replies["elicitation"] = "Ada"
        asked = await peer.call_tool("ask", {"ref": "asked", "kinds": list(replies)})
        assert all(word in asked.content[0].text for word in replies.values())

        assert (await peer.list_resources()).resources[0].name == "rates"
        assert (await peer.list_resource_templates()).resource_templates[0].name == "account"
        assert "bank holds" in (await peer.read_resource("bank://account/7")).contents[0].text
        assert (await peer.list_prompts()).prompts[0].name == "greet"
        prompt = await peer.get_prompt("greet", {"who": "Ada"})
        assert prompt.messages[0].content.text == "bank: greet Ada"
        return SimpleNamespace(revision=peer.protocol_version, progress=progress)
