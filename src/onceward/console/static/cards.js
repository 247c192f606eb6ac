// What needs a person, as cards. The server says what each needs, and what would mend it.

import { buttons, situation } from "./decide.js";
import { h } from "./dom.js";
import { badge, callBadge, command, toolName } from "./parts.js";
import { payload } from "./payload.js";
import { ago, sentence, short, withShortIds } from "./words.js";

export const callCard = (call) =>
  h(
    "article.card",
    { "data-key": call.id },
    h("header", h("a.row.clip", { href: `#/calls/${call.id}` }, toolName(call)), callBadge(call)),
    h("p", call.need ? situation(call) : sentence(call.detail || `It is ${call.state}`)),
    h("div.inset", payload(call, "arguments")),
    h(
      "footer",
      h("small.dim.clip", [short(call.id), call.principal, call.key].filter(Boolean).join(" · ")),
      buttons(call),
    ),
  );

export const choices = (need) =>
  need.choices.map((choice) => h("p", `${choice.when}: `, command(choice.command)));

export const needCard = (need) =>
  h(
    "article.card",
    { "data-key": `${need.type} ${need.subject}` },
    h("header", h("a.row.clip.tool", { href: `#/${need.page}` }, need.title), badge(need.standing)),
    h("p", h("strong", `${need.headline}. `), need.detail && sentence(withShortIds(need.detail))),
    choices(need),
    need.since && h("footer", h("small.dim", `${short(need.subject)} · ${ago(need.since)}`)),
  );
