"""The shell server under the official client, which checks each answer against its schema."""

import asyncio

import official
import pytest
from rig import NEW, ONCEWARD
from shells import arguments, lines, root_of, survivors
from waiting import PATIENCE


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.02)


async def tour(rig, command, mode):
    root, logged, notices = root_of(rig), [], []

    async def on_log(message):
        logged.append(message.data)

    async def on_notice(message):
        notices.append(getattr(message, "method", None))

    options = {"logging_callback": on_log, "log_level": "info", "message_handler": on_notice}
    async with official.client(rig, command, mode=mode, **options) as peer:

        async def call(tool, **given):
            return (await peer.call_tool(tool, given)).structured_content

        tools = {tool.name: tool for tool in (await peer.list_tools()).tools}
        for name in ["run", "read_output", "list_commands", "describe_command"]:
            assert tools[name].output_schema
            assert tools[name].annotations.read_only_hint == (name != "run")
        assert (await call("list_commands", query="seq"))["commands"][0]["name"] == "seq"
        assert (await call("describe_command", name="seq"))["path"].endswith("/seq")
        ran = await call("run", argv=["seq", "10000"])
        assert (await call("read_output", output_id=ran["output_id"], limit=4))["text"] == "1\n2\n"

        waiting = asyncio.create_task(call("run", command="echo $$ > pid; echo up; sleep 300"))
        await until(lambda: "up\n" in logged)
        waiting.cancel()
        await until(lambda: not survivors(map(int, lines(root / "pid"))))

        uri = (root / "note").as_uri()
        if mode == "legacy":
            await peer.subscribe_resource(uri)
            await call("run", command="echo hello > note")
            await until(lambda: "notifications/resources/updated" in notices)
        else:
            async with peer.listen(resource_subscriptions=[uri]) as changes:
                await call("run", command="echo hello > note")
                assert (await asyncio.wait_for(anext(changes), PATIENCE)).uri == uri
        assert (await peer.read_resource(uri)).contents[0].text == "hello\n"
        (template,) = (await peer.list_resource_templates()).resource_templates
        assert template.uri_template.replace("{+path}", "note") == uri


# Not "auto", which falls back to the old era if a server is slow to start.
@pytest.mark.filterwarnings("ignore::mcp.shared.exceptions.MCPDeprecationWarning")
@pytest.mark.parametrize(("wrapped", "mode"), [(False, "legacy"), (False, NEW), (True, NEW)])
def test_the_official_client_can_use_every_feature(rig, wrapped, mode):
    front = [*ONCEWARD, "wrap", "--"] if wrapped else []
    asyncio.run(tour(rig, [*front, *ONCEWARD, *arguments(rig)], mode))
