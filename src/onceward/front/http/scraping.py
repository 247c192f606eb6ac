"""`/metrics`, and who may read it."""

from onceward.engine import Engine
from onceward.front.http.exchange import HttpError, HttpExchange
from onceward.telemetry.tally import Tally

SCOPE = "onceward:metrics"  # So that a scraper need not be able to read and settle everyone's work.


class Scraping:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._tally = engine, Tally()
        engine.observers.append(self._tally)
        engine.ledger.on_sync = self._tally.syncs.add

    async def answer(self, exchange: HttpExchange) -> None:
        caller = exchange.caller
        if not (caller.is_local or caller.is_operator or SCOPE in caller.scopes):
            challenge = f'Bearer realm="onceward", error="insufficient_scope", scope="{SCOPE}"'
            cause = f"Metrics are for operators, and for tokens with the scope {SCOPE}"
            raise HttpError(403, cause, headers=[(b"www-authenticate", challenge.encode())])
        if exchange.verb not in ("GET", "HEAD"):
            raise HttpError(405, "Use GET", headers=[(b"allow", b"GET, HEAD")])
        from onceward.telemetry import metrics

        await exchange.reply(
            200, await metrics.scrape(self._engine, self._tally), metrics.MEDIA_TYPE
        )
