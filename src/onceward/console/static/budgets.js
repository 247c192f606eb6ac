// What is spent of each budget.

import { h } from "./dom.js";
import { badge, empty, heading, table, toolName } from "./parts.js";

const COLUMNS = { Budget: "", For: "", Spent: "", Per: "figure wide", "": "wide" };

function row({ id, server, tools, by, spent, limit, per, is_spent }) {
  const bar = h("progress", { value: spent, max: limit, "aria-label": "Share spent" });
  const cells = [toolName({ server, tool: tools }), by, `${spent} of ${limit}`, per];
  return { key: id, cells: [...cells, is_spent ? badge("spent") : bar] };
}

const none = ({ is_operator }) =>
  is_operator
    ? empty("budgets", "No budget is in use", "One appears with the first call that spends of it.")
    : empty("budgets", "Only an operator sees budgets", "They sum up everyone's calls.");

export const budgets = {
  title: "Budgets",
  load: (get) => get("budgets"),
  render: ({ budgets }, { pulse }) => [
    heading("Budgets", "Each covers a span that slides."),
    h("div.panel", budgets.length ? table(COLUMNS, budgets.map(row)) : none(pulse.viewer)),
  ],
};
