"""A refunds agent that is restarted after a refund, and words it differently the second time.

pip install '.[agent]'
python examples/refunds_agent.py              # A scripted model, with no network.
python examples/refunds_agent.py openai:NAME  # Any model that Pydantic AI knows.
"""

import sys
import tempfile

from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import onceward
from onceward.adapters.pydantic_ai import Protect

refunds = []
reasons = iter(["It arrived broken", "Damaged in transit"])


def refund(charge: str, amount: int, reason: str) -> str:
    """Pays a charge back."""
    refunds.append(amount)
    return f"Refunded {amount} on {charge}"


def scripted(messages, _info):
    if len(messages) > 1:
        return ModelResponse([TextPart(messages[-1].parts[0].content)])
    arguments = {"charge": "ch_1", "amount": 20, "reason": next(reasons)}
    return ModelResponse([ToolCallPart("refund", arguments)])


model = sys.argv[1] if len(sys.argv) > 1 else FunctionModel(scripted)
with (
    tempfile.TemporaryDirectory() as folder,
    onceward.BlockingGateway(ledger=f"{folder}/ledger.db") as gateway,
):
    agent = Agent(model, tools=[refund], capabilities=[Protect(gateway)])
    for _ in range(2):  # The second run has no history, as after a crash.
        print(agent.run_sync("Refund 20 on ch_1. It is broken", conversation_id="ticket-7").output)
print(f"Refunds made: {len(refunds)}")
