// The runs of agents, and one run turn by turn, each call beside its result.

import { choices } from "./cards.js";
import { h } from "./dom.js";
import { back, badge, empty, facts, heading, panel, table, time, tone } from "./parts.js";
import { code, json } from "./payload.js";
import { count, duration, number } from "./words.js";

const RUNS = {
  State: "state",
  Goal: "",
  Turns: "figure wide",
  Tokens: "figure wide",
  Began: "figure when",
};

function runRow(run) {
  const href = `#/agents/${run.id}`;
  const goal = h("a.row.tool", { href }, run.goal);
  const cells = [badge(run.state), goal, run.turn_count, number(run.tokens), time(run.created_at)];
  return { key: run.id, href, cells };
}

const exchange = (call) =>
  h(
    "div.exchange",
    h(
      "header",
      h(
        call.operation ? "a.row.tool" : "span.tool",
        { href: call.operation && `#/calls/${call.operation}` },
        call.tool,
      ),
      h("span.dim.clip", call.purpose),
      call.state ? badge(call.state) : call.is_error && badge("failed"),
    ),
    h(
      "div.pair",
      h("div.inset", json(call.arguments)),
      h("div.inset", call.result === null ? h("p.absent", "No result yet.") : code(call.result)),
    ),
  );

const turn = ({ text, tokens, calls }, place) =>
  panel(
    calls.length ? `Turn ${place + 1}` : "Answer",
    tokens > 0 && h("small.dim", count(tokens, "token")),
    text && h("p.prose", text),
    calls.map(exchange),
  );

export const agents = {
  title: "Agents",
  load: (get) => get("agents"),
  render: ({ agents }) => [
    heading("Agents", "A model's work towards a goal, turn by turn."),
    h(
      "div.panel",
      agents.length
        ? table(RUNS, agents.map(runRow))
        : empty(
            "agents",
            "No agent has run yet",
            "Each run appears here, with every call beside its result.",
            "onceward agent --help",
          ),
    ),
  ],
};

export const agent = {
  title: "Agent run",
  load: (get, { id }) => get(`agents/${id}`),
  render: (run) => [
    back("#/agents", "Agents"),
    heading(["Agent run", badge(run.state)], h("code", run.id)),
    run.detail &&
      h(
        "div.notice",
        { "data-tone": tone(run.state) },
        h("p", run.detail),
        run.need && choices(run.need),
      ),
    facts(
      ["Began", time(run.created_at)],
      ["At work for", duration(run.seconds)],
      ["Tokens", number(run.tokens)],
      ["Caller", run.principal],
      ["Key", run.key],
    ),
    panel("Goal", null, h("p.prose", run.goal)),
    run.roadmap && panel("Roadmap", null, h("p.prose", run.roadmap)),
    run.turns.map(turn),
  ],
};
