"""Context packets from Python: a client, a test double, and routes for Flask and FastAPI."""

from onceward.core.contract import Refusal
from onceward.packets.blocking import Client
from onceward.packets.client import AsyncClient
from onceward.packets.double import Double
from onceward.packets.errors import (
    ConnectError,
    ConnectTimeout,
    OutcomeUnknown,
    PacketError,
    ReadTimeout,
    ValidationError,
)
from onceward.packets.packet import Event, Packet
from onceward.packets.service import Service

__all__ = [
    "AsyncClient",
    "Client",
    "ConnectError",
    "ConnectTimeout",
    "Double",
    "Event",
    "OutcomeUnknown",
    "Packet",
    "PacketError",
    "ReadTimeout",
    "Refusal",
    "Service",
    "ValidationError",
]
