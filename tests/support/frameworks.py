"""A refunds agent in each real framework, driven by a scripted model.

A script is a list of turns, and a turn is a list of calls: (tool, arguments). As a program, this
takes a framework and a script, and prints what the model was told.
"""

import asyncio
import contextlib
import json
import os
import sys
import uuid
from pathlib import Path

import onceward


def refund(charge: str, reason: str = "", fault: str = "") -> str:
    """Pays a charge back."""
    if fault == "declined":
        raise onceward.NotDone("The card was declined")
    with Path("books").open("a") as books:
        print(charge, file=books)
    if fault == "kill":
        os._exit(9)
    if fault == "timeout":
        raise TimeoutError
    return f"Refunded {charge}"


class Agent:
    """`run` goes on from the last run's history, or from none if `forgets`."""

    def __init__(self, gateway, functions=(refund,), tools=None, server=None):
        """`server` is an MCP server's command. Its calls time out after a second."""
        self.gateway, self.functions, self.tools, self.server = gateway, functions, tools, server
        self.history = []

    async def run(self, script, conversation="ticket-7", forgets=False):
        self._turns, self.told = iter(script), []
        self.history = await self._run(conversation, [] if forgets else self.history)
        return self.told

    def next_calls(self, results):
        """`results` are those since the model's last turn."""
        self.told += results
        turn = next(self._turns, [])
        if turn == "kill":  # The answer was delivered, and nothing has stored it.
            os._exit(9)
        return [(f"call_{uuid.uuid4().hex}", tool, arguments) for tool, arguments in turn]


def latest(items, is_result):
    count = next((n for n, item in enumerate(reversed(items)) if not is_result(item)), 0)
    return items[len(items) - count :]


class OpenAi(Agent):
    options = {}  # noqa: RUF012

    async def _run(self, conversation, history):
        import agents
        from agents.mcp import MCPServerStdio
        from openai.types import responses

        from onceward.adapters.openai_agents import protect

        next_calls = self.next_calls

        class Model(agents.Model):
            async def get_response(self, system_instructions, input, *_, **__):
                results = latest(input, lambda item: item.get("type") == "function_call_output")
                output = [
                    responses.ResponseFunctionToolCall(
                        type="function_call", call_id=id, name=tool, arguments=json.dumps(arguments)
                    )
                    for id, tool, arguments in next_calls([str(it["output"]) for it in results])
                ]
                text = responses.ResponseOutputText(type="output_text", text="Done", annotations=[])
                last = responses.ResponseOutputMessage(
                    id="m", type="message", role="assistant", status="completed", content=[text]
                )
                return agents.ModelResponse(output or [last], agents.Usage(), None)

            def stream_response(self, *_, **__):
                raise NotImplementedError

        async with contextlib.AsyncExitStack() as stack:
            servers = []
            if self.server:
                launch = {"command": self.server[0], "args": self.server[1:]}
                server = MCPServerStdio(launch, client_session_timeout_seconds=1)
                servers.append(await stack.enter_async_context(server))
            tools = [agents.function_tool(each, **self.options) for each in self.functions]
            agent = agents.Agent("refunds", model=Model(), tools=tools, mcp_servers=servers)
            result = await agents.Runner.run(
                protect(agent, self.gateway, self.tools),
                [*history, {"role": "user", "content": "Refund it"}],
                run_config=agents.RunConfig(group_id=conversation, tracing_disabled=True),
            )
        return result.to_input_list()


class LangChain(Agent):
    def middleware(self, own):
        return [own]

    def model(self):
        from langchain_core.language_models import BaseChatModel
        from langchain_core.messages import AIMessage
        from langchain_core.outputs import ChatGeneration, ChatResult

        next_calls = self.next_calls

        class Model(BaseChatModel):
            _llm_type = property(lambda _: "scripted")

            def bind_tools(self, *_, **__):
                return self

            def _generate(self, messages, *_, **__):
                results = [it.text for it in latest(messages, lambda it: it.type == "tool")]
                calls = [{"id": id, "name": n, "args": args} for id, n, args in next_calls(results)]
                message = AIMessage("" if calls else "Done", tool_calls=calls)
                return ChatResult(generations=[ChatGeneration(message=message)])

        return Model()

    async def _run(self, conversation, history):
        from langchain.agents import create_agent

        from onceward.adapters.langchain import Protect

        async with contextlib.AsyncExitStack() as stack:
            tools = list(self.functions)
            if self.server:
                from langchain.mcp import MCPAdapter

                adapter = await stack.enter_async_context(MCPAdapter(mcp_client(self.server)))
                tools += await adapter.list_tools()
            agent = create_agent(
                self.model(), tools, middleware=self.middleware(Protect(self.gateway, self.tools))
            )
            config = {"configurable": {"thread_id": conversation}}
            state = await agent.ainvoke({"messages": [*history, ("user", "Refund it")]}, config)
        return state["messages"]


class PydanticAi(Agent):
    async def _run(self, conversation, history):
        import pydantic_ai
        from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
        from pydantic_ai.models.function import FunctionModel

        from onceward.adapters.pydantic_ai import Protect

        def model(messages, _):
            results = [str(it.content) for it in messages[-1].parts if hasattr(it, "tool_name")]
            calls = [ToolCallPart(n, args, id) for id, n, args in self.next_calls(results)]
            return ModelResponse(calls or [TextPart("Done")])

        toolsets = []
        if self.server:
            from pydantic_ai.mcp import MCPToolset

            toolsets.append(MCPToolset(mcp_client(self.server)))
        agent = pydantic_ai.Agent(
            FunctionModel(model),
            tools=self.functions,
            toolsets=toolsets,
            capabilities=[Protect(self.gateway, self.tools)],
        )
        result = await agent.run("Refund it", message_history=history, conversation_id=conversation)
        return result.all_messages()


def mcp_client(command):
    from fastmcp.client import Client
    from fastmcp.client.transports import StdioTransport

    return Client(StdioTransport(command[0], command[1:], keep_alive=False), timeout=1)


FRAMEWORKS = {"agents": OpenAi, "langchain": LangChain, "pydantic_ai": PydanticAi}


async def main(framework, script):
    async with onceward.Gateway() as gateway:
        print(json.dumps(await FRAMEWORKS[framework](gateway).run(json.loads(script))))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
