// One call beside its result, with its attempts and its history.

import { lastList } from "./calls.js";
import { buttons, situation } from "./decide.js";
import { h } from "./dom.js";
import {
  back,
  badge,
  callBadge,
  conversationLink,
  facts,
  heading,
  panel,
  time,
  tone,
  toolName,
} from "./parts.js";
import { payload } from "./payload.js";
import { timeline } from "./timeline.js";
import { undoButton } from "./undo.js";
import { capital, clock, count, duration, isActive, repeats, took, withShortIds } from "./words.js";

const notice = (shade, title, text) =>
  h("p.notice", { "data-tone": shade }, h("strong", `${title} `), text);

function notices(call) {
  const conflicts = call.history.filter((entry) => entry.conflict);
  return [
    conflicts.map((entry) => notice("bad", "Conflict.", entry.reason)),
    call.run &&
      notice("quiet", "This is the call to a plan, and ends as its run does.", [
        h("a", { href: `#/plans/${call.run}` }, "Go to the run →"),
      ]),
    call.need?.type === "operation.unknown" &&
      notice("doubt", "This may or may not have happened.", situation(call)),
    call.pause === "approval" && notice("wait", "This call needs approval.", situation(call)),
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

const callLink = (id, words) => h("a", { href: `#/calls/${id}` }, words);

/** A call that was held, or the one that it was held for. */
const related = (title) => (other) =>
  panel(
    title,
    h("span.tagged", callLink(other.id, toolName(other)), callBadge(other)),
    payload(other, "arguments"),
  );

const mayUndo = (call) =>
  call.state === "succeeded" && call.effect !== "read" && !call.undo && !call.undoes;

export const call = {
  title: "Call",
  load: (get, { id }) => get(`calls/${id}`),
  render: (call) => [
    back(lastList, "Calls"),
    heading(
      [toolName(call), callBadge(call)],
      h("code", call.id),
      mayUndo(call) ? undoButton({ id: call.id }) : buttons(call),
    ),
    notices(call),
    facts(
      ["Began", time(call.created_at)],
      ["Took", took(call)],
      ["Caller", call.principal],
      ["Effect", capital(call.effect)],
      ["Code", call.code],
      ["Key", call.key],
      [
        "Conversation",
        call.conversation &&
          h("a", { href: conversationLink(call.conversation) }, call.conversation),
      ],
      ["Source", call.source],
      ["Undoes", call.undoes && callLink(call.undoes, "An earlier write")],
      ["Its undo", call.undo && callLink(call.undo.id, capital(call.undo.state))],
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
      call.held_by.map(related("The earlier call that it was held for")),
      answer(call),
      call.held.map(related("A later call that was held for it")),
      ["before", "recovered result", "kept error", "late result", "late error"].map(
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
