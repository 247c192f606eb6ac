// The Undo button, which shows what it would do before it does it.

import { confirm, toast } from "./dialog.js";
import { h } from "./dom.js";
import { badge, toolName } from "./parts.js";
import { json } from "./payload.js";
import { ask } from "./session.js";
import { count, short, withShortIds } from "./words.js";

const write = ({ undo, reason, ...call }) =>
  h(
    "li",
    h("div.tagged", badge(call.verdict), toolName(call), h("small.dim", short(call.id))),
    undo && h("div.inset", h("p.absent", `With ${undo.tool}:`), json(undo.arguments)),
    reason && h("p.dim", withShortIds(reason)),
  );

async function preview(selection) {
  const found = await ask(`undo?${new URLSearchParams(selection)}`);
  const isUnsettled = found.writes.some((each) => each.verdict === "unsettled");
  const content = [
    h(
      "p",
      isUnsettled
        ? "Nothing can be undone until every write is settled."
        : "The latest goes first. It stops rather than overwrite a later change.",
    ),
    h("ol.preview", found.writes.map(write)),
    found.more > 0 && h("p.dim", `And ${count(found.more, "earlier write")}.`),
  ];
  async function send() {
    const { run } = await ask("undo", { body: { ...selection, digest: found.digest } });
    location.hash = `#/plans/${run}`;
  }
  if (found.count) confirm(`Undo ${count(found.count, "write")}`, content, send);
  else confirm("Nothing can be undone", content);
}

/** `selection` has a `conversation`, or the `id` of a call or of a run. */
export const undoButton = (selection) =>
  h(
    "button",
    { onclick: () => preview(selection).catch((error) => toast(error.message)) },
    "Undo…",
  );
