// An approver's queue. A notification's link names a call, which then comes first.

import { callCard } from "./cards.js";
import { h } from "./dom.js";
import { empty, heading } from "./parts.js";

export const approvals = {
  title: "Approvals",
  async load(get, { id }) {
    const [{ calls }, named] = await Promise.all([get("approvals"), id && get(`calls/${id}`)]);
    return { calls: named ? [named, ...calls.filter((call) => call.id !== id)] : calls };
  },
  render: ({ calls }) => [
    heading("Approvals", "The calls that wait for you, oldest first."),
    calls.length
      ? h("div.cards", calls.map(callCard))
      : h("div.panel", empty("good", "Nothing to approve", "A call that waits appears here.")),
  ],
};
