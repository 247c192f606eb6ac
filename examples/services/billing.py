"""A FastAPI service, with Pydantic models. Run it with: uvicorn billing:app --port 8001"""

from fastapi import FastAPI
from pydantic import BaseModel, Field

from onceward.packets import Packet, Refusal, Service

app = FastAPI()
service = Service(app, "billing")
balances = {"shop": 100}


class Charge(BaseModel):
    account: str
    amount: int = Field(gt=0)


class Receipt(BaseModel):
    reference: str
    balance: int


@service.route("charge", input=Charge, output=Receipt)
async def charge(payload: Charge, packet: Packet) -> Receipt:
    """Takes an amount from an account."""
    if balances.get(payload.account, 0) < payload.amount:
        raise Refusal("INSUFFICIENT_FUNDS", "The account does not hold that much")
    balances[payload.account] -= payload.amount
    return Receipt(reference=packet.context_id, balance=balances[payload.account])
