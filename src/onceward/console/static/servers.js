// Each server's health and latency, and the nodes that share the ledger.

import { h } from "./dom.js";
import { badge, empty, heading, healthTiles, panel, table, tile, tone } from "./parts.js";
import { ago, duration, now, number } from "./words.js";

const TOOLS = {
  Tool: "",
  Calls: "figure",
  Failed: "figure wide",
  Repeats: "figure wide",
  Median: "figure",
  "95th": "figure wide",
};
const NODES = { Node: "name", Role: "", Servers: "wide", Process: "figure wide", Up: "figure" };

/** A node reports such as "up, revision 2025-11-25", or "down: " and the cause. */
function standing(report) {
  const [, state, detail] = report.match(/^([^,:]*)[,:]?\s*(.*)$/s);
  return h("span.tagged", badge(state || "not started"), h("small.dim", detail));
}

function trend(calls) {
  const slowest = Math.max(...calls.map((call) => call.latency ?? 0)) || 1;
  const bar = ({ state, latency }) =>
    h("span", {
      "data-tone": tone(state),
      style: { height: `${Math.round(100 * Math.sqrt((latency ?? 0) / slowest))}%` },
      title: `${state}, ${duration(latency)}`,
    });
  return h(
    "span.trend.wide",
    { role: "img", "aria-label": "The latency of the latest calls" },
    calls.map(bar),
  );
}

function server({ name, health, trend: calls, tools }) {
  const row = (tool) => ({
    key: tool.name,
    cells: [
      h(
        "a.row.tool",
        { href: `#/calls?${new URLSearchParams({ server: name, q: `${name}/${tool.name}` })}` },
        tool.name,
      ),
      ...[tool.calls, tool.failed, tool.repeats].map(number),
      ...[tool.p50, tool.p95].map(duration),
    ],
  });
  return panel(
    name,
    [
      h("span.standings", health.length ? health.map(standing) : badge("no node has it")),
      trend(calls),
    ],
    tools.length ? table(TOOLS, tools.map(row)) : h("p.absent", "No recent calls."),
  );
}

function nodes(all) {
  const row = (node) => ({
    key: node.id,
    cells: [
      h("code", node.id),
      node.role,
      Object.keys(node.servers).join(", "),
      node.pid,
      duration(now() - node.started_at),
    ],
  });
  return panel(
    "Nodes",
    null,
    all.length
      ? table(NODES, all.map(row))
      : h("p.absent", "No gateway is running on this ledger."),
  );
}

export const servers = {
  title: "Servers",
  load: (get) => get("health"),
  render: (health) => [
    heading("Servers", `Figures cover the ledger's last ${number(health.sample)} calls at most.`),
    h(
      "div.tiles",
      tile(
        "Calls",
        number(health.calls),
        health.since ? `the first ${ago(health.since)}` : "none yet",
        "#/calls",
      ),
      tile(
        "Failed",
        number(health.failed),
        "the server answered with an error",
        "#/calls?state=failed",
      ),
      healthTiles(health),
    ),
    health.servers.length
      ? health.servers.map(server)
      : h(
          "div.panel",
          empty(
            "servers",
            "No servers yet",
            "A server appears once a gateway has it, or it is called.",
            "onceward serve",
          ),
        ),
    health.nodes && nodes(health.nodes),
  ],
};
