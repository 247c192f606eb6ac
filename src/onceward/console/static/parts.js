// The small pieces that every view is made of.

import { h } from "./dom.js";
import { capital, clock, count, duration, number } from "./words.js";

const RING = "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18z";
const ICONS = {
  inbox: "M3 13l3-8h12l3 8v6H3zM3 13h5l1.5 3h5l1.5-3h5",
  calls: "M9 6h12M9 12h12M9 18h12M3.5 6h1M3.5 12h1M3.5 18h1",
  timeline: "M3 6h9M8 12h10M14 18h7",
  plans: "M3 9h6v6H3zM15 3h6v6h-6zM15 15h6v6h-6zM9 12h3M15 6h-3v12h3",
  agents: "M12 3l2.3 6.7L21 12l-6.7 2.3L12 21l-2.3-6.7L3 12l6.7-2.3z",
  servers: "M3 4h18v7H3zM3 14h18v7H3zM7 7.5h.1M7 17.5h.1",
  talk: "M4 4h16v12H9l-5 4z",
  budgets: "M4 18a9 9 0 1 1 16 0zM12 14l4-5",
  search: "M11 4a7 7 0 1 0 0 14 7 7 0 0 0 0-14zM16 16l5 5",
  theme: "M20 14.5A8.5 8.5 0 0 1 9.5 4 8.5 8.5 0 1 0 20 14.5z",
  leave: "M10 4H4v16h6M9 12h12M17 8l4 4-4 4",
  good: "M5 12.5l4.5 4.5L19 7.5",
  bad: "M6 6l12 12M18 6L6 18",
  doubt: "M8 8.5a4 4 0 1 1 6 3.5c-1.3.8-2 1.5-2 3M12 19.5v.1",
  wait: "M9 5v14M15 5v14",
  undone: "M9 4L4 9l5 5M4 9h10a5.5 5.5 0 0 1 0 11h-3",
  busy: "M12 4a8 8 0 1 1-8 8",
  quiet: `${RING}M8 12h8`,
};
const TONES = {
  good: ["succeeded", "finished", "up", "answered"],
  bad: ["failed", "not undone", "down", "conflict", "spent", "cannot undo"],
  doubt: ["unknown", "paused", "maybe sent", "undo unknown", "interrupted", "unsettled", "stops here"],
  wait: ["waiting", "needs approval", "undone"],
  busy: ["running", "undoing", "will undo"],
};

export const icon = (name) =>
  h(
    `svg.icon.${name}`,
    { viewBox: "0 0 24 24", "aria-hidden": "true" },
    h("path", { d: ICONS[name] }),
  );

export const tone = (state) => Object.keys(TONES).find((t) => TONES[t].includes(state)) ?? "quiet";

export const stateIcon = (state) => icon(state === "undone" ? state : tone(state));

export const badge = (state) =>
  h("span.badge", { "data-tone": tone(state) }, stateIcon(state), capital(state));

export function callBadge(call) {
  if (call.undo?.state === "succeeded") return badge("undone");
  return badge(call.pause === "approval" ? "needs approval" : call.state);
}

export const conversationLink = (name) => `#/conversations?${new URLSearchParams({ name })}`;

let flags = "";

export const setFlags = (given) => (flags = given);

/** A command that finds this ledger when it is copied. */
export const command = (words) => h("code", words + flags);

export const toolName = (call) =>
  h("span.tool", h("span.dim.server", call.server, " / "), call.tool);

export const time = (at, words = clock(at)) =>
  h("time", { title: new Date(at * 1000).toLocaleString() }, words);

export const heading = (title, about, ...beside) =>
  h("header.heading", h("div", h("h1", title), about && h("p.dim", about)), beside);

export const back = (href, name) => h("a.back", { href }, `← ${name}`);

export const panel = (title, aside, ...body) =>
  h("section.panel", { "data-key": title }, h("header", h("h2", title), aside), body);

export const empty = (picture, title, advice, command) =>
  h("div.empty", icon(picture), h("h2", title), h("p.dim", advice), command && h("code", command));

/** Pairs of a name and a value. One without a value is left out. */
export const facts = (...pairs) =>
  h(
    "dl.facts",
    pairs.map(([name, value]) => value && h("div", h("dt", name), h("dd", value))),
  );

export const tile = (label, value, note, href) =>
  h(
    href ? "a.tile" : "div.tile",
    { href },
    h("span.dim", label),
    h("strong", value),
    h("small.dim", note),
  );

export function healthTiles(health) {
  const among = health.calls ? `in the last ${count(health.calls, "call")}` : "no recent calls";
  const tail = health.p95 === null ? "no recent answers" : `95th percentile ${duration(health.p95)}`;
  return [
    tile("Repeats prevented", number(health.repeats), among),
    tile("Median latency", duration(health.p50), tail, "#/servers"),
  ];
}

/** `columns` maps each title to its class, which sets its width and whether a phone shows it. */
export function table(columns, rows) {
  const kinds = Object.values(columns);
  const head = Object.entries(columns).map(([title, kind]) => h("th", { class: kind }, title));
  const row = ({ key, href, cells }) =>
    h(
      "tr",
      { "data-key": key, onclick: href && ((event) => follow(event, href)) },
      cells.map((cell, place) => h("td", { class: kinds[place] }, cell)),
    );
  return h("table", h("thead", h("tr", head)), h("tbody", rows.map(row)));
}

function follow(event, href) {
  if (!event.target.closest("a") && getSelection().isCollapsed) location.hash = href;
}
