// Each server's health and latency, and the nodes that share the ledger.

import { h } from "./dom.js";
import { badge, empty, heading, healthTiles, panel, table, tile, tone } from "./parts.js";
import { ago, duration, now, number } from "./words.js";

const TOOLS = {
  Tool: "",
  "Latency, median to 95th": "wide",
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

/** All of a page's bars share one scale: a square root, so that quick tools still show. */
function spread({ p50, p95 }, slowest) {
  const bar = (latency) =>
    h("span", { style: { width: `${(100 * Math.sqrt(latency / slowest)).toFixed(1)}%` } });
  return p50 !== null && h("span.spread", { "aria-hidden": "true" }, bar(p95), bar(p50));
}

const tally = (value, shade) =>
  h(value ? "strong.toned" : "span.dim", { "data-tone": shade }, number(value));

function server({ name, health, trend: calls, tools }, slowest) {
  const row = (tool) => ({
    key: tool.name,
    cells: [
      h(
        "a.row.tool",
        { href: `#/calls?${new URLSearchParams({ server: name, q: `${name}/${tool.name}` })}` },
        tool.name,
      ),
      spread(tool, slowest),
      number(tool.calls),
      tally(tool.failed, "bad"),
      tally(tool.repeats, "accent"),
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

function panels(all) {
  const slowest = Math.max(1e-6, ...all.flatMap((each) => each.tools.map((tool) => tool.p95 ?? 0)));
  return all.map((each) => server(each, slowest));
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
        `${number(health.unreached)} could not reach their server`,
        "#/calls?q=error",
      ),
      healthTiles(health),
    ),
    health.servers.length
      ? panels(health.servers)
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
