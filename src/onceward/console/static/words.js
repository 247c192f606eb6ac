// Puts ids, times and numbers into plain words.

let drift = 0;

/** Ages are told by the ledger's clock, which may not be the browser's. */
export const setClock = (time) => (drift = time - Date.now() / 1000);
export const now = () => Date.now() / 1000 + drift;

/** The end of an id. Its start is a time, which neighbours share. */
export const short = (id) => id.slice(-8);
export const withShortIds = (text) => text.replace(/\b(?:[0-9a-f]+-){4}[0-9a-f]{12}\b/g, short);

export const number = (value) => value.toLocaleString("en");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const capital = (text) => text[0].toUpperCase() + text.slice(1);
export const sentence = (text) => (/[.!?…]$/.test(text) ? text : `${text}.`);

export function duration(seconds) {
  if (seconds == null) return "–";
  for (const [unit, size] of [
    ["d", 86400],
    ["h", 3600],
    ["min", 60],
  ]) {
    if (seconds >= 2 * size) return `${Math.round(seconds / size)} ${unit}`;
  }
  if (seconds >= 1) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 0.001 ? "<1 ms" : `${Math.round(seconds * 1000)} ms`;
}

export const ago = (time) => (now() - time < 10 ? "just now" : `${duration(now() - time)} ago`);

export function clock(time, { exact = false } = {}) {
  const moment = new Date(time * 1000);
  const isToday = moment.toDateString() === new Date().toDateString();
  const day = isToday
    ? ""
    : `${moment.toLocaleDateString("en", { month: "short", day: "numeric" })} `;
  const fraction = exact ? `.${String(moment.getMilliseconds()).padStart(3, "0")}` : "";
  return day + moment.toTimeString().slice(0, 8) + fraction;
}

export const repeats = (call) =>
  `The same call came ${call.repeats === 1 ? "once" : `${number(call.repeats)} times`} more, and was not sent again`;

export const isActive = (call) => ["queued", "waiting", "running"].includes(call.state);
/** The time that it was queued or running, without any wait for a person. */
export function took({ history }) {
  const lasted = ({ at, state }, place) =>
    ["queued", "running"].includes(state) ? (history[place + 1]?.at ?? now()) - at : 0;
  return duration(history.map(lasted).reduce((sum, each) => sum + each, 0));
}
