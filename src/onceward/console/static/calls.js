// The calls that match a search, as a list or along a timeline.

import { h } from "./dom.js";
import { noCallsYet } from "./overview.js";
import { callBadge, empty, heading, icon, table, time, toolName } from "./parts.js";
import { gist } from "./payload.js";
import { refresh } from "./session.js";
import { timeline } from "./timeline.js";
import { capital, clock, count, repeats, short, took, withShortIds } from "./words.js";

const PAGE = 50;
const FILTERS = ["q", "state", "server", "effect"];
const STATES = ["queued", "waiting", "running", "succeeded", "failed", "aborted", "unknown"];
const columns = (namesCallers) => ({
  State: "state",
  Tool: "name",
  ...(namesCallers && { Caller: "who wide" }),
  Arguments: "wide",
  Outcome: "wide",
  Took: "figure wide",
  Began: "figure when",
});

let typing;

/** The list that a person last looked at, with its search. */
export let lastList = "#/calls";

/** A search of a large ledger comes in pieces, and is not repeated every second. */
async function load(get, { section, query }, show) {
  lastList = `#/${section}?${query}`;
  const { servers } = await get("servers");
  const search = new URLSearchParams(query);
  const found = { servers, calls: [] };
  for (;;) {
    search.set("limit", PAGE - found.calls.length);
    const { calls, before, searched } = await get(`calls?${search}`);
    Object.assign(found, { calls: [...found.calls, ...calls], before, searched });
    found.isSearching = before !== null && found.calls.length < PAGE;
    if (!found.isSearching) return found;
    found.isStill = true;
    show(found);
    search.set("before", before);
  }
}

function link({ section, query }, changes) {
  const pairs = Object.entries({ ...Object.fromEntries(query), before: null, ...changes });
  return `#/${section}?${new URLSearchParams(pairs.filter(([, value]) => value))}`;
}

function filters(route, servers) {
  const { query } = route;
  function search({ target }) {
    clearTimeout(typing);
    typing = setTimeout(
      () => target.isConnected && location.replace(link(route, { q: target.value })),
      200,
    );
  }
  function choice(name, values, label = capital) {
    const chosen = query.get(name);
    const option = (value) => h("option", { value, selected: value === chosen }, label(value));
    return h(
      "select",
      {
        "aria-label": capital(name),
        onchange: (e) => (location.hash = link(route, { [name]: e.target.value })),
      },
      h("option", { value: "" }, `Any ${name}`),
      [...new Set([...values, chosen])].filter(Boolean).map(option),
    );
  }
  return h(
    "div.filters",
    { role: "search", "data-key": "filters" },
    h(
      "label.search",
      icon("search"),
      h("input", {
        type: "search",
        "aria-label": "Search",
        placeholder: "Search tools, arguments, results, callers, keys and ids",
        maxlength: 500,
        value: query.get("q"),
        oninput: search,
      }),
      h("kbd", "/"),
    ),
    choice("state", STATES),
    choice("server", servers, String),
    choice("effect", ["write", "idempotent", "read"]),
  );
}

/** A phone has no room for the other columns, so what tells two calls apart comes below. */
const name = (call, href) => [
  h(
    "div.tagged",
    h("a.row.clip", { href }, toolName(call)),
    call.attempts.length > 1 && h("span.tag", `${call.attempts.length} tries`),
    call.repeats > 0 &&
      h("span.tag.accent", { title: repeats(call) }, count(call.repeats, "repeat")),
    call.source === "drill" && h("span.tag", "drill"),
    call.undoes && h("span.tag", "undo"),
  ),
  h("div.narrow.clip", gist(call.preview)),
  h("small.narrow.dim", `${short(call.id)} · ${clock(call.created_at)}`),
];

export function callList(calls, viewer) {
  const namesCallers = viewer.is_operator && calls.some((call) => call.principal !== "local");
  const row = (call, href = `#/calls/${call.id}`) => ({
    key: call.id,
    href,
    cells: [
      callBadge(call),
      name(call, href),
      ...(namesCallers ? [call.principal] : []),
      gist(call.preview),
      h("span.dim", withShortIds(call.outcome)),
      took(call),
      time(call.created_at),
    ],
  });
  return table(
    columns(namesCallers),
    calls.map((call) => row(call)),
  );
}

function nothing({ query }) {
  if (![...FILTERS, "before"].some((name) => query.has(name))) return noCallsYet();
  return empty(
    "search",
    "No call matches",
    "A search reads the first 8 KiB of each call's arguments and result.",
  );
}

function pages(found, route) {
  if (found.isSearching) {
    const share = `${Math.floor(100 * found.searched)}%`;
    return h(
      "p.pages.dim",
      h("progress", { value: found.searched }),
      `Searching older calls: ${share}`,
    );
  }
  const clear = Object.fromEntries(FILTERS.map((name) => [name, null]));
  return h(
    "p.pages",
    h("span.dim", count(found.calls.length, "call")),
    found.isStill && h("button", { onclick: refresh }, "Search again"),
    FILTERS.some((name) => route.query.has(name)) &&
      h("a.button", { href: link(route, clear) }, "Clear filters"),
    route.query.has("before") && h("a.button", { href: link(route, {}) }, "Newest"),
    found.before !== null &&
      h("a.button", { href: link(route, { before: found.before }) }, "Older →"),
  );
}

const view = (title, about, draw) => ({
  title,
  load,
  render: (found, route) => [
    heading(title, about),
    filters(route, found.servers),
    found.calls.length > 0
      ? h("div.panel", draw(found.calls, route.pulse.viewer))
      : !found.isSearching && h("div.panel", nothing(route)),
    pages(found, route),
  ],
});

export const calls = view("Calls", "Every tool call, newest first.", callList);
export const timelines = view(
  "Timeline",
  "What waited, what ran, and what was tried again.",
  (found) => timeline(found),
);
