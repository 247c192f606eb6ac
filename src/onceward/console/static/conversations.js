// Conversations, and what one of them changed.

import { callList } from "./calls.js";
import { h } from "./dom.js";
import { back, conversationLink, empty, heading, panel, table, time } from "./parts.js";
import { undoButton } from "./undo.js";
import { number } from "./words.js";

const COLUMNS = { Conversation: "", Calls: "figure wide", Changes: "figure", Last: "figure when" };

function row({ name, calls, changes, at }) {
  const href = conversationLink(name);
  const cells = [h("a.row.tool", { href }, name), number(calls), number(changes), time(at)];
  return { key: name, href, cells };
}

const all = ({ conversations }) => [
  heading("Conversations", "Those of the ledger's latest calls."),
  h(
    "div.panel",
    conversations.length
      ? table(COLUMNS, conversations.map(row))
      : empty("talk", "No conversations yet", "A call is in one if its caller names it."),
  ),
];

const one = ({ name, changes, others, is_cut }, viewer) => [
  back("#/conversations", "Conversations"),
  heading(
    name,
    is_cut && "Only its latest calls are shown.",
    changes.length > 0 && undoButton({ conversation: name }),
  ),
  panel(
    "What it changed",
    null,
    changes.length ? callList(changes, viewer) : h("p.absent", "Nothing."),
  ),
  others.length > 0 && panel("Its other calls", null, callList(others, viewer)),
];

export const conversations = {
  title: "Conversations",
  load: (get, { query }) => get(`conversations?${query}`),
  render: (found, { pulse }) => (found.conversations ? all(found) : one(found, pulse.viewer)),
};
