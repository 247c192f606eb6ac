// Shows stored JSON. It is never parsed, so numbers keep every digit and a cut text still reads.

import { h } from "./dom.js";
import { number, short } from "./words.js";

const TOKEN = /"(?:[^"\\]|\\.)*"?|[{[]\s*[}\]]|[{}[\],:]|[^\s"{}[\],:]+/g;
const COLOURED = 4000; // Tokens. A longer text is left plain, since it is redrawn every second.

function colour(token, next) {
  if (token === '"[redacted]"') return h("span.redacted", "[redacted]");
  if (token[0] === '"') return h(next === ":" ? "span.name" : "span.string", token);
  return h("span.literal", token);
}

export function json(text) {
  const tokens = text.match(TOKEN) ?? [];
  let depth = 0;
  const line = () => `\n${"  ".repeat(Math.max(depth, 0))}`;
  const pieces = tokens.map((token, place) => {
    if (token === "{" || token === "[") return (depth++, token + line());
    if (token === "}" || token === "]") return (depth--, line() + token);
    if (token === ",") return token + line();
    if (token === ":") return ": ";
    return tokens.length > COLOURED ? token : colour(token, tokens[place + 1]);
  });
  return code(tokens.length > COLOURED ? pieces.join("") : pieces);
}

export const code = (content) => h("pre", content);

/** Arguments on one line, without the punctuation. */
export function gist(text) {
  const tokens = (text.match(TOKEN) ?? []).slice(1);
  if (tokens.at(-1) === "}") tokens.pop();
  return tokens.map((token, place) => {
    if (tokens[place + 1] === ":") return h("span.dim", token.slice(1, -1));
    return { ":": " ", ",": "\u2002 " }[token] ?? token.replace(/^"(.+)"$/, "$1");
  });
}

export function payload(call, kind) {
  const stored = call.payloads[kind];
  if (!stored) return h("p.absent", "No longer stored: it was dropped for space.");
  const cut = h(
    "p.cut",
    `Only the start of ${number(stored.size)} bytes is shown. For all of it: `,
    h("code", `onceward show ${short(call.id)}`),
  );
  if (!stored.words) return [stored.is_cut && cut, json(stored.json)];
  return [code(stored.words), h("details", h("summary", "As JSON"), json(stored.json))];
}
