// One call beside its result, with its attempts and its history.

import { buttons, situation } from "./decide.js";
import { h } from "./dom.js";
import { back, badge, callBadge, facts, heading, panel, time, tone, toolName } from "./parts.js";
import { payload } from "./payload.js";
import { timeline } from "./timeline.js";
import { capital, clock, count, duration, isActive, repeats, took, withShortIds } from "./words.js";

const notice = (shade, title, text) =>
  h("p.notice", { "data-tone": shade }, h("strong", `${title} `), text);

function notices(call) {
  const conflicts = call.history.filter((entry) => entry.conflict);
  return [
    conflicts.map((entry) => notice("bad", "Conflict.", entry.reason)),
    call.state === "unknown" &&
      notice("doubt", "This may or may not have happened.", situation(call)),
    call.pause === "approval" && notice("wait", "This call needs your approval.", situation(call)),
  ];
}

function answer(call) {
  const kind = ["result", "error"].find((name) => call.payloads[name]);
  if (kind || call.answered) return panel(capital(kind ?? "result"), null, payload(call, kind));
  const why = isActive(call) ? (call.waits_for ?? call.progress ?? "Running") : call.detail;
  return panel(
    "Result",
    null,
    h("p.absent", isActive(call) ? "None yet. " : "None came. ", withShortIds(why)),
  );
}

const event = (at, shade, title, text) =>
  h(
    "li",
    { "data-tone": shade },
    h("div", title, text && h("p.dim", text)),
    time(at, clock(at, { exact: true })),
  );

function history(call) {
  const entry = ({ at, state, actor, reason }) =>
    event(
      at,
      tone(state),
      [h("strong", capital(state)), h("span.dim", ` · ${actor}`)],
      withShortIds(reason),
    );
  const events = call.history.map((e) => [e.at, entry(e)]);
  if (call.repeats > 0) {
    const title = h("strong", `${count(call.repeats, "repeat")} prevented`);
    events.push([call.repeated_at, event(call.repeated_at, "accent", title, repeats(call))]);
  }
  return h(
    "ol.events",
    events.sort(([a], [b]) => a - b).map(([, item]) => item),
  );
}

function attempts(call) {
  if (!call.attempts.length) return h("p.absent", "None: it has not been sent.");
  const attempt = ({ number, began_at, ended_at, result }) =>
    h(
      "li",
      h("strong", `#${number}`),
      badge(result ?? "no answer yet"),
      h("span.dim", ended_at && `after ${duration(ended_at - began_at)}`),
      time(began_at, clock(began_at, { exact: true })),
    );
  return h("ol.attempts", call.attempts.map(attempt));
}

export const call = {
  title: "Call",
  load: (get, { id }) => get(`calls/${id}`),
  render: (call) => [
    back("#/calls", "Calls"),
    heading([toolName(call), callBadge(call)], h("code", call.id), buttons(call)),
    notices(call),
    facts(
      ["Began", time(call.created_at)],
      ["Took", took(call)],
      ["Caller", call.principal],
      ["Effect", capital(call.effect)],
      ["Code", call.code],
      ["Key", call.key],
      ["Conversation", call.conversation],
      ["Locks", call.locks.map((lock) => lock.label).join(", ")],
      ["After", call.after.join(", ")],
      ["Node", call.node],
      ["Part of", call.parent && h("a", { href: `#/plans/${call.parent}` }, "A plan's run")],
    ),
    h(
      "div.pair",
      panel(
        "Arguments",
        call.redacted && h("span.tag", "Some are redacted"),
        payload(call, "arguments"),
      ),
      answer(call),
      ["recovered result", "kept error", "late result", "late error"].map(
        (kind) => call.payloads[kind] && panel(capital(kind), null, payload(call, kind)),
      ),
    ),
    panel("Timeline", null, timeline([call])),
    h(
      "div.pair.ragged",
      panel("History", null, history(call)),
      panel("Attempts", null, attempts(call)),
    ),
  ],
};
