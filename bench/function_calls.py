"""`function_calls.py ENGINE SECONDS CALLERS`: prints the rate of a function that does nothing.

Both keep their default settings for SQLite. A step has a workflow, as a call has a conversation.
"""

import asyncio
import json
import sys
import time

engine, seconds, callers = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])


def numbers():
    """Yields for that long, and then prints the rate."""
    began, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        yield (count := count + 1)
    print(json.dumps(count / elapsed))


shared = numbers()


def nothing(number: int) -> int:
    return number


async def nothing_async(number: int) -> int:
    return number


async def with_onceward_async():
    import onceward

    async with onceward.Gateway(ledger="ledger.db") as gateway:
        function = gateway.tool(nothing_async)

        async def caller(name):
            with gateway.conversation(name):
                for number in shared:
                    await function(number)

        await asyncio.gather(*(caller(str(each)) for each in range(callers)))


def with_onceward():
    import onceward

    with onceward.BlockingGateway(ledger="ledger.db") as gateway, gateway.conversation("bench"):
        function = gateway.tool(nothing)
        for number in shared:
            function(number)


def with_dbos(is_async):
    from dbos import DBOS

    DBOS(config={"name": "bench", "system_database_url": "sqlite:///dbos.db", "log_level": "ERROR"})
    step, async_step = DBOS.step()(nothing), DBOS.step()(nothing_async)

    @DBOS.workflow()
    def workflow():
        for number in shared:
            step(number)

    @DBOS.workflow()
    async def async_workflow():
        for number in shared:
            await async_step(number)

    async def together():
        await asyncio.gather(*(async_workflow() for _ in range(callers)))

    DBOS.launch()
    asyncio.run(together()) if is_async else workflow()
    DBOS.destroy()


{
    "onceward": with_onceward,
    "onceward-async": lambda: asyncio.run(with_onceward_async()),
    "dbos": lambda: with_dbos(False),
    "dbos-async": lambda: with_dbos(True),
}[engine]()
