// The first page: what needs a person, and then what ran last.

import { callCard, needCard } from "./cards.js";
import { h } from "./dom.js";
import { empty, heading, healthTiles, icon, panel, tile } from "./parts.js";
import { timeline } from "./timeline.js";
import { number } from "./words.js";

const LATEST = 12;

export const noCallsYet = () =>
  empty(
    "calls",
    "No calls yet",
    "Put Onceward in front of a server, and each call appears here as it happens.",
    "onceward install",
  );

/** On a ledger that others fill, one look may not reach back to the viewer's own calls. */
const noneFound = ({ before }) =>
  before === null
    ? noCallsYet()
    : empty("calls", "No recent calls", "The list of all calls searches further back.");

export const overview = {
  title: "Overview",

  async load(get) {
    const paths = ["attention", "health", `calls?limit=${LATEST}`];
    const [attention, health, latest] = await Promise.all(paths.map(get));
    return { attention, health, latest };
  },

  render({ attention, health, latest }, { pulse: { counts } }) {
    const cards = [...attention.calls.map(callCard), ...attention.others.map(needCard)];
    const more = counts.unknown + counts.approval + counts.others - cards.length;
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
              "Calls to decide, runs that are stuck and servers that are down appear here.",
            ),
          ),
      more > 0 &&
        h("p.dim", `These are the oldest. ${number(more)} more will follow as you decide.`),
      panel(
        "Latest calls",
        h("a", { href: "#/calls" }, "All calls →"),
        latest.calls.length ? timeline(latest.calls.toReversed()) : noneFound(latest),
      ),
    ];
  },
};
