"""Histories in which models call: they word each retry anew, and read what they are told."""

import asyncio
import contextlib
import itertools
import re
from dataclasses import dataclass

from simulation import checks
from simulation.history import History
from simulation.node import Connection

CLIENT = "claude-code"
HOLDS = ("POSSIBLE_REPEAT", "SERVER_RESTARTED")
ANSWERED = ("succeeded", "failed")
MAY_HAVE_HAPPENED = "It may have taken effect all the same"
READING_TAKES = 2.0  # P8's own figure: a call that comes sooner after a hold has not heard it.
WIRE = 0.05  # More than a request or an answer spends between a caller and the ledger.
LONGEST_BACKOFF = 5.0  # For a server that has crashed, or failed to start, again and again.
ABOUT = re.compile(r"That call \(([\w-]+)\) ([^.:]+)")


@dataclass
class Model:
    conversation: str | None
    changes: str  # What is new in each of its retries.
    connection: Connection | None = None


class ModelHistory(History):
    write_tools = ("pay", "pay", "pay_checked", "pay_by_id")

    def _settings(self):
        dice = self.dice
        self.has_reloads = self.is_crowded = False
        self.tools = dice.sample(self.write_tools, dice.choice([1, 1, 2]))
        self.models = [
            Model(
                dice.choice([None, None, f"thread-{number}"]),
                dice.choice(["memo", "memo", "nonce", "key", "nothing"]),
            )
            for number in range(dice.choice([1, 1, 2]))
        ]
        self.numbers = itertools.count()
        return super()._settings()

    def _invent(self, number):
        return {"name": self.dice.choice(self.tools), "arguments": {"ref": f"ref-{number}"}}

    def _worded(self, intent, model):
        arguments, meta, new = dict(intent["arguments"]), {}, f"new-{next(self.numbers)}"
        if model.changes == "key":
            meta["onceward/key"] = new
        elif model.changes != "nothing":
            arguments[model.changes] = new
        if model.conversation:
            meta["onceward/conversation"] = model.conversation
        return {"name": intent["name"], "arguments": arguments, "_meta": meta}

    async def _pursue(self, intent):
        """Rewords a call that got no answer. One that was held is given up or made again."""
        dice, model = self.dice, self.dice.choice(self.models)
        await asyncio.sleep(dice.choice([dice.uniform(0, 0.1), dice.uniform(0, 4)]))
        params = self._worded(intent, model)
        for _ in range(5):
            request = await self._ask(model, params)
            if request.was_read and request.tag.get("state") == "succeeded":
                return
            if not (request.was_read and request.tag.get("code") in HOLDS):
                params = self._worded(intent, model)
            elif intent["arguments"]["ref"] in request.text and dice.random() < 0.7:
                return
            await asyncio.sleep(dice.choice([0, dice.uniform(0, 0.5), dice.uniform(0, 3)]))

    async def _ask(self, model, params):
        dice = self.dice
        if model.connection is None or model.connection.is_closed or dice.random() < 0.1:
            model.connection = await self._connect(CLIENT)
        connection = model.connection
        self.log("call", params, "on node", self.nodes.index(connection.node))
        request = connection.call(params)
        if dice.random() < 0.1:
            connection.node.steps_to_live = dice.randint(1, 80)
        patience = dice.uniform(0, 0.05) if dice.random() < 0.35 else 3
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(request.over.wait(), patience)
        if not request.over.is_set():
            how = dice.choice(["timed out", "timed out", "hang up"])
            self.log(how, params["arguments"])
            if how == "hang up":
                connection.end_session()
            else:
                connection.cancel(request, how)
        elif request.tag.get("code") in HOLDS and dice.random() < 0.15:
            self.log("timed out", params["arguments"], "as its hold was on the way")
            connection.cancel(request, "timed out")
        return request

    async def _judge(self):
        await self._calm_down()
        await self._get_through()
        await self._calm_down()
        checks.promises_of_each_operation(self)
        heard_first(self)
        held_only_for_a_loss(self)
        held_only_once(self)
        no_new_try_at_an_unknown(self)
        answered_only_by_its_own(self)
        await self._settle_by_hand()
        checks.nothing_is_left(self)

    async def _get_through(self):
        """Whatever is left over, a new call is sent after one hold at most, even if it changes
        sessions. A call that was held earlier is not held twice more either."""
        await asyncio.sleep(1.5)  # For the last late answer, which would be news.
        for number, tool in enumerate(self.tools):
            params = {"name": tool, "arguments": {"ref": f"last-{number}"}}
            code = await self._insist(params, None)
            await self._calm_down()
            if code == "STILL_RUNNING":
                ended = f"SELECT code FROM operations WHERE id = '{self.requests[-1].tag['id']}'"
                ((code,),) = self.disk.rows(ended)
            if code in ("DEADLINE_EXCEEDED", "SERVER_UNAVAILABLE"):
                await asyncio.sleep(LONGEST_BACKOFF)
                await self._insist(params, None)
                await self._calm_down()
            was_sent = any(w.arguments["ref"] == f"last-{number}" for w in self.bank.writes)
            assert was_sent, f"Through: {params} was never sent: {self.requests[-1].text}"
        for hold in [request for request in self.requests if request.tag.get("code") in HOLDS][:3]:
            is_there = hold.connection.node.is_serving and not hold.connection.is_closed
            await self._insist(hold.params, hold.connection if is_there else None)
            await self._calm_down()

    async def _insist(self, params, connection):
        """Only the node that ran a server knows of its restart, so each may tell of its own."""
        asked = []
        while True:
            request = (connection or await self._connect(CLIENT)).call(params)
            await request.over.wait()
            if (code := request.tag.get("code")) not in HOLDS:
                return code
            is_its_news = code == "SERVER_RESTARTED" and request.connection.node not in asked
            assert is_its_news or not asked, f"Through: {params} was held twice"
            asked.append(request.connection.node)


def _conversation(request):
    return request.params.get("_meta", {}).get("onceward/conversation")


def _is_same_call(one, other):
    return all(one.params[part] == other.params[part] for part in ("name", "arguments"))


def _is_same_listener(one, other):
    names = _conversation(one), _conversation(other)
    return names[0] == names[1] and (names[0] is not None or one.connection is other.connection)


def _are_apart(one, other):
    names = _conversation(one), _conversation(other)
    return all(names) and names[0] != names[1]


def _holds(history):
    return [r for r in history.requests if r.tag.get("code") == "POSSIBLE_REPEAT"]


def _first_sends(history):
    """Each operation whose first attempt reached the bank: that write, and its request."""
    firsts = (write for write in history.bank.writes if write.request is not None)
    return {write.operation: (write, history.requests[write.request]) for write in firsts}


def _ledger_may_lag(history, request):
    """Whether the ledger may not know what became of the request's answer."""
    node = request.connection.node
    return history.disk_was_faulty or node.was_frozen or node.is_dead


def _is_known_to_be_missed(history, answered, call):
    """An answer that crossed its caller's timeout counts until the ledger learns of that."""
    if not answered.is_cancelled or _ledger_may_lag(history, answered):
        return False
    return max(answered.gave_up_at, answered.answered_at) + WIRE < call.sent_at


def _had_time_to_read(hold, call, left_at):
    """A frozen node may have been slow to give the hold, or to take the call in."""
    given_at = hold.sent_at if hold.connection.node.was_frozen else hold.answered_at
    arrived_at = left_at if call.connection.node.was_frozen else call.sent_at + WIRE
    return arrived_at - given_at >= READING_TAKES


def _has_heard(history, call, left_at, first, operation, *, must_be_its_own, needs_hold):
    """Whether an answer told of the operation in time for this call to be written with the news."""
    for other in history.requests:
        was_answered = other.answers and other.answered_at <= left_at
        if not was_answered or _is_known_to_be_missed(history, other, call):
            continue
        code, counts = other.tag.get("code"), _is_same_listener(call, other) or not must_be_its_own
        is_its_answer = other.tag.get("id") == operation and code != "STILL_RUNNING"
        is_its_answer |= bool(other.error) and _is_same_call(other, first)  # An error has no tag.
        if counts and is_its_answer and not needs_hold:
            return True
        tells = operation in other.text or "also unheard" in other.text
        is_read = _is_same_call(call, other) or (counts and _had_time_to_read(other, call, left_at))
        if code == "POSSIBLE_REPEAT" and tells and is_read:
            return True
    return False


def heard_first(history):
    """No write leaves while its caller has yet to hear of an earlier one to the same tool."""
    sends = _first_sends(history)
    ended = history.disk.rows("SELECT operation, state FROM all_history")
    states = dict(history.disk.rows("SELECT id, state FROM operations"))
    doubtful = checks.failed_in_doubt(history)
    for (lost, first), (write, call) in itertools.permutations(sends.values(), 2):
        if first.params["name"] != call.params["name"] or _are_apart(first, call):
            continue
        if (lost.operation, "aborted") in ended:
            continue
        is_unknown = first.tag.get("code") == "OUTCOME_UNKNOWN"
        is_unknown = is_unknown and states[lost.operation] == "unknown"
        is_doubtful = MAY_HAVE_HAPPENED in first.text and lost.operation in doubtful
        lost_at = first.answered_at if is_unknown or is_doubtful else first.gave_up_at
        if lost_at is None or max(lost_at, lost.sent_at) + WIRE > call.sent_at:
            continue
        # What was on disk when its caller was told needs no further commit, and so cannot lag.
        was_stored = (is_unknown or is_doubtful) and first.synced_state in ("unknown", "failed")
        if (history.disk_was_faulty or first.connection.node.was_frozen) and not was_stored:
            continue
        heard = _has_heard(
            *(history, call, write.sent_at, first, lost.operation),
            must_be_its_own=is_unknown,
            needs_hold=is_doubtful,
        )
        assert heard, f"P8: {write} left before its caller had heard of {lost}"


def held_only_for_a_loss(history):
    sends = _first_sends(history)
    for hold in _holds(history):
        about = ABOUT.findall(hold.text)
        assert about, f"Held: {hold.text} names no earlier call"
        for operation, fate in about:
            if operation not in sends:
                continue
            write, first = sends[operation]
            has_landed = history.bank.effects(write.arguments["ref"])
            assert has_landed or fate != "succeeded", f"Held: {hold.text} is false"
            is_plain = "code" not in first.tag and MAY_HAVE_HAPPENED not in first.text
            got_answer = first.was_read and first.tag.get("state") in ANSWERED and is_plain
            # A key that was aborted may come again, and be sent and answered only then.
            is_earlier = first.sent_at <= hold.answered_at
            is_needless = got_answer and is_earlier and not _ledger_may_lag(history, first)
            assert not is_needless, f"Held: nothing was lost, but {hold.text}"
            is_apart = _are_apart(first, hold) and not _is_same_call(first, hold)
            assert not is_apart, f"Held: for another conversation's call: {hold.text}"


def held_only_once(history):
    """After a hold, the same call is held again only for something new. So is any other, once
    there was time to read."""
    # The holds of one key share an operation, so a timeout that crosses one takes them all back.
    crossed = {hold.tag["id"] for hold in _holds(history) if hold.is_cancelled}
    for first, again in itertools.permutations(_holds(history), 2):
        wait = 0 if _is_same_call(first, again) else READING_TAKES
        is_after = first.tag["id"] not in crossed and first.answered_at + wait <= again.sent_at
        if _is_same_listener(first, again) and is_after and not _ledger_may_lag(history, first):
            told = set(ABOUT.findall(first.text)) & set(ABOUT.findall(again.text))
            assert not told, f"Through: {again.params} was held twice for {told}"


def _without_nonce(request):
    arguments = {name: it for name, it in request.params["arguments"].items() if name != "nonce"}
    return request.params["name"], arguments


def no_new_try_at_an_unknown(history):
    """A new key or request id does not get a write past an unknown one, even after a hold."""
    sql = "SELECT operation, state FROM all_history ORDER BY version"
    states = history.disk.rows(sql)
    for (lost, first), (write, call) in itertools.permutations(_first_sends(history).values(), 2):
        own = [state for operation, state in states if operation == lost.operation]
        has_stayed = first.synced_state == own[-1] == "unknown" and own.count("unknown") == 1
        is_like = _without_nonce(first) == _without_nonce(call) and not _are_apart(first, call)
        is_later = has_stayed and first.answered_at < call.sent_at
        assert not (is_like and is_later), f"Unknown: {write} may repeat {lost}"


def answered_only_by_its_own(history):
    """A call with a new key, request id or conversation is never joined or replayed."""
    keys = dict(history.disk.rows("SELECT id, key FROM operations"))
    sends = _first_sends(history)
    for request in history.requests:
        if request.tag.get("state") in ANSWERED and request.tag["id"] in sends:
            _, first = sends[request.tag["id"]]
            key = request.params.get("_meta", {}).get("onceward/key")
            is_its_own = _is_same_call(first, request) and not _are_apart(first, request)
            is_its_own = is_its_own and key in (None, keys[request.tag["id"]])
            assert is_its_own, f"Replayed: {request.params} got the answer of {first.params}"
