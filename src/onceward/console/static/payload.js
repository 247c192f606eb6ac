// Shows stored JSON. Only its strings are parsed, so numbers keep every digit.

import { h } from "./dom.js";
import { command } from "./parts.js";
import { number, short } from "./words.js";

const TOKEN = /"(?:[^"\\]|\\.)*"?|[{[]\s*[}\]]|[{}[\],:]|[^\s"{}[\],:]+/g;
const COLOURED = 4000; // Tokens. A longer text is left plain, since it is redrawn every second.

/** A string's text. One that was cut short loses the escape that it ends in. */
function decoded(token) {
  for (const whole of [token, `${token.replace(/\\(u[0-9a-f]{0,3})?$/i, "")}"`]) {
    try {
      return JSON.parse(whole);
    } catch {
      continue;
    }
  }
  return token;
}

/** Only a quote, a backslash or a control character stays escaped. */
const readable = (token) => (token[0] === '"' ? JSON.stringify(decoded(token)) : token);

function colour(token, next) {
  if (token === '"[redacted]"') return h("span.redacted", "[redacted]");
  if (token[0] !== '"') return h("span.literal", token);
  if (next === ":") return h("span.name", readable(token));
  // Several lines get a frame, so that none of them can pass for another field.
  const text = decoded(token);
  return text.includes("\n") ? h("span.string.lines", text) : h("span.string", readable(token));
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
    return tokens.length > COLOURED ? readable(token) : colour(token, tokens[place + 1]);
  });
  return code(tokens.length > COLOURED ? pieces.join("") : pieces);
}

export const code = (content) => h("pre", content);

/** Arguments on one line, without the punctuation. */
export function gist(text) {
  const tokens = (text.match(TOKEN) ?? []).slice(1);
  if (tokens.at(-1) === "}") tokens.pop();
  return tokens.map((token, place) => {
    if (tokens[place + 1] === ":") return h("span.dim", decoded(token));
    return { ":": " ", ",": "\u2002 " }[token] ?? readable(token).replace(/^"(.+)"$/, "$1");
  });
}

export function payload(call, kind) {
  const stored = call.payloads[kind];
  if (!stored) return h("p.absent", "No longer stored: it was dropped for space, or erased.");
  const cut = h(
    "p.cut",
    `Only the start of ${number(stored.size)} bytes is shown. For all of it: `,
    command(`onceward show ${short(call.id)}`),
  );
  if (!stored.words) return [stored.is_cut && cut, json(stored.json)];
  return [code(stored.words), h("details", h("summary", "As JSON"), json(stored.json))];
}
