// The first page: what needs a person, and then what ran last.

import { buttons, situation } from "./decide.js";
import { h } from "./dom.js";
import {
  badge,
  callBadge,
  empty,
  heading,
  healthTiles,
  icon,
  panel,
  tile,
  toolName,
} from "./parts.js";
import { payload } from "./payload.js";
import { planAdvice } from "./plans.js";
import { timeline } from "./timeline.js";
import { ago, count, number, short } from "./words.js";

const LATEST = 12;

export const noCallsYet = () =>
  empty(
    "calls",
    "No calls yet",
    "Put Onceward in front of a server, and each call appears here as it happens.",
    "onceward wrap -- COMMAND",
  );

/** On a ledger that others fill, one look may not reach back to the viewer's own calls. */
const noneFound = ({ before }) =>
  before === null
    ? noCallsYet()
    : empty("calls", "No recent calls", "The list of all calls searches further back.");

const callCard = (call) =>
  h(
    "article.card",
    { "data-key": call.id },
    h("header", h("a.row.clip", { href: `#/calls/${call.id}` }, toolName(call)), callBadge(call)),
    h("p", situation(call)),
    h("div.inset", payload(call, "arguments")),
    h(
      "footer",
      h("small.dim.clip", [short(call.id), call.principal, call.key].filter(Boolean).join(" · ")),
      buttons(call),
    ),
  );

const planCard = (run) =>
  h(
    "article.card",
    { "data-key": run.id },
    h(
      "header",
      h("a.row.clip", { href: `#/plans/${run.id}` }, toolName({ server: "plan", tool: run.name })),
      badge(run.state),
    ),
    planAdvice(run),
    h("footer", h("small.dim", `${short(run.id)} · ${run.principal} · ${ago(run.updated_at)}`)),
  );

export const overview = {
  title: "Overview",

  async load(get) {
    const paths = ["attention", "health", `calls?limit=${LATEST}`];
    const [attention, health, latest] = await Promise.all(paths.map(get));
    return { attention, health, latest };
  },

  render({ attention, health, latest }, { pulse: { counts } }) {
    // A run that is paused on an unknown call goes on once that call is settled.
    const cards = [
      ...attention.calls.map(callCard),
      ...attention.plans.filter((r) => !r.blocker).map(planCard),
    ];
    const more = counts.unknown + counts.approval - attention.calls.length;
    const held = counts.queued + counts.waiting;
    return [
      heading("Overview"),
      h(
        "div.tiles",
        tile(
          "To decide",
          number(counts.unknown + counts.approval),
          `${number(counts.unknown)} unknown, ${number(counts.approval)} to approve`,
        ),
        tile(
          "Running now",
          number(counts.running),
          `${number(held)} queued or waiting`,
          "#/calls?state=running",
        ),
        healthTiles(health),
      ),
      h("h2.section", "Needs you"),
      cards.length
        ? h("div.cards", cards)
        : h(
            "p.calm",
            { "data-tone": "good" },
            icon("good"),
            h(
              "span",
              h("strong", "Nothing needs you. "),
              "Calls to approve, and writes whose outcome is unknown, appear here.",
            ),
          ),
      more > 0 &&
        h("p.dim", `These are the oldest. ${count(more, "more call")} will follow as you decide.`),
      panel(
        "Latest calls",
        h("a", { href: "#/calls" }, "All calls →"),
        latest.calls.length ? timeline(latest.calls.toReversed()) : noneFound(latest),
      ),
    ];
  },
};
