// Settling, approving and cancelling. The server says which of these a viewer may do.

import { confirm } from "./dialog.js";
import { h } from "./dom.js";
import { toolName } from "./parts.js";
import { payload } from "./payload.js";
import { ask } from "./session.js";
import { ago, duration, isActive, now, sentence, short } from "./words.js";

const ACTIONS = {
  done: {
    label: "It happened",
    outcome: "done",
    confirm: "Settle as done",
    effect: "The call is recorded as succeeded. A retry with its key is not sent again.",
    hint: "What did you check?",
  },
  not_done: {
    label: "It did not happen",
    outcome: "not_done",
    confirm: "Settle as not done",
    effect: "Nothing is sent now, but a retry will be. If this call did happen, it happens twice.",
    hint: "What did you check?",
  },
  approve: {
    label: "Approve",
    confirm: "Approve and run",
    effect: "The call is sent with these arguments. The approval covers this call alone.",
    hint: "Why?",
    style: ".primary",
  },
  deny: {
    label: "Deny",
    confirm: "Deny the call",
    effect: "The call is not sent. Its caller is told that you denied it, with your note.",
    hint: "Why not?",
  },
  cancel: {
    label: "Cancel call",
    confirm: "Cancel the call",
    effect: "A write that was already sent may still take effect. Its outcome is then unknown.",
  },
};

export const buttons = (call) =>
  h(
    "div.buttons",
    call.actions.map((action) => {
      const { label, style = "" } = ACTIONS[action];
      return h(
        `button${style}`,
        { "data-key": action, onclick: () => decide(call, action) },
        label,
      );
    }),
  );

/** What a person needs to know, beside the arguments, to decide. */
export function situation(call) {
  if (call.pause === "approval") {
    const left = duration(Math.max(call.deadline_at - now(), 0));
    return [
      call.refusal ? sentence(call.refusal) : "Nothing is sent until you approve.",
      `It expires in ${left}, and its caller is then told that it did not run.`,
      call.need.detail && sentence(call.need.detail),
    ]
      .filter(Boolean)
      .join(" ");
  }
  const sent = call.attempts.at(-1);
  const fenced = call.locks.filter((lock) => lock.declared).map((lock) => lock.label);
  return [
    sent && `Sent ${ago(sent.began_at)}.`,
    sentence(call.detail),
    `Check at ${call.server} whether it took effect.`,
    call.refusal && sentence(call.refusal),
    fenced.length > 0 && `Writes to ${fenced.join(", ")} are refused until then.`,
  ]
    .filter(Boolean)
    .join(" ");
}

function decide(call, action) {
  const { confirm: title, effect, hint, outcome } = ACTIONS[action];
  const note = h("input", {
    maxlength: 2000,
    placeholder: hint,
    autocomplete: "off",
    autofocus: true,
  });
  const content = [
    h("p", toolName(call), h("span.dim", ` · ${short(call.id)} · by ${call.principal}`)),
    h("div.inset", payload(call, "arguments")),
    h("p", effect),
    hint && h("label", "Note for the history (optional)", note),
  ];
  confirm(title, content, async () => {
    const body = { outcome, version: call.version, note: note.value };
    const after = await ask(`v1/operations/${call.id}/${outcome ? "resolve" : action}`, { body });
    return action === "cancel" ? cancelled(after) : after.detail;
  });
}

function cancelled(call) {
  if (isActive(call)) return "The cancel is recorded, but the call's node has not acted on it yet";
  const wasAnswered = ["succeeded", "failed"].includes(call.state);
  return wasAnswered ? "The server answered before it could be cancelled" : call.detail;
}
