// Asks a person to confirm, in a dialog that live updates leave alone.

import { h } from "./dom.js";
import { Refusal, refresh } from "./session.js";

const LOST = "No answer came, so this may or may not be recorded. It is safe to try again.";

/** `send` gives the words for a toast, if any. Without it, the dialog only tells. */
export function confirm(title, content, send) {
  const fault = h("p.fault", { role: "alert" });
  const submit = send && h("button.primary", title);

  async function onsubmit(event) {
    event.preventDefault();
    submit.disabled = true;
    try {
      const said = await send();
      dialog.close();
      if (said) toast(said);
    } catch (error) {
      fault.replaceChildren(h("span", error instanceof Refusal ? error.message : LOST));
      submit.disabled = error.status === 409;
    }
    refresh();
  }

  const leave = h("button", { type: "button", onclick: () => dialog.close() }, "Go back");
  const dialog = h(
    "dialog",
    { "aria-label": title, onclose: () => dialog.remove() },
    h("form", { onsubmit }, h("h2", title), content, fault, h("div.buttons", leave, submit)),
  );
  document.body.append(dialog);
  dialog.showModal();
}

export const closeDialogs = () => document.querySelectorAll("dialog").forEach((it) => it.close());

export function toast(text) {
  const message = h("p", text);
  document.getElementById("toast").replaceChildren(message);
  setTimeout(() => message.remove(), 6000);
}
