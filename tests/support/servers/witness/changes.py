"""Who wants to hear of changes: sessions in the old era, and listen requests in the new."""

from calls import META, encode
from journal import record

SESSIONS, LISTENERS = [], []


def subscribe(call):
    call.session.subscriptions.add(call.params["uri"])
    return {}


def unsubscribe(call):
    call.session.subscriptions.discard(call.params["uri"])
    return {}


def listen(call):
    tag = {META + "subscriptionId": call.id}
    wanted = call.params["notifications"]
    call.notify("subscriptions/acknowledged", notifications=wanted, _meta=tag)
    LISTENERS.append(call)
    record("listening", wanted=wanted)
    call.cancelled.wait()
    LISTENERS.remove(call)
    return {"_meta": tag}


def list_changed(kind):
    for session in list(SESSIONS):
        session.send(encode(method=f"notifications/{kind}/list_changed"))
    for call in list(LISTENERS):
        if call.params["notifications"].get(f"{kind}ListChanged"):
            call.notify(f"{kind}/list_changed", _meta={META + "subscriptionId": call.id})


def updated(uri):
    for session in list(SESSIONS):
        if uri in session.subscriptions:
            session.send(encode(method="notifications/resources/updated", params={"uri": uri}))
    for call in list(LISTENERS):
        if uri in call.params["notifications"].get("resourceSubscriptions", []):
            call.notify("resources/updated", uri=uri, _meta={META + "subscriptionId": call.id})
