// Calls along one axis of time: waiting, running, retries and replays.

import { h } from "./dom.js";
import { icon, tone, toolName } from "./parts.js";
import { capital, clock, duration, now, repeats, took } from "./words.js";

const LASTING = ["queued", "waiting", "running", "unknown"];
const TICKS = [0, 0.25, 0.5, 0.75, 1];

const percent = (share) => `${(100 * share).toFixed(2)}%`;

function spans(call, present) {
  return call.history.flatMap((entry, place) => {
    const end = call.history[place + 1]?.at ?? Math.max(present, entry.at);
    return LASTING.includes(entry.state) ? [{ ...entry, end }] : [];
  });
}

/** Maps times onto 0 to 1. A long stretch with no event is folded, or it would crush the rest. */
function axis(calls, present) {
  const all = calls.flatMap((call) => spans(call, present));
  const events = calls.flatMap((call) => [...call.history.map((e) => e.at), call.repeated_at ?? []].flat());
  const times = [...new Set([...events, ...all.map((span) => span.end)])].sort((a, b) => a - b);
  const runs = all.filter((s) => s.state === "running" && s.end < present).map((s) => s.end - s.at);
  const longest = Math.max(1, 2 * (runs.sort((a, b) => a - b)[Math.floor(0.9 * runs.length)] ?? 0));
  const offsets = [0];
  const folds = [];
  for (let place = 1; place < times.length; place++) {
    const gap = times[place] - times[place - 1];
    offsets.push(offsets.at(-1) + (gap > longest ? longest / 2 : gap));
    if (gap > longest) folds.push({ at: times[place - 1], end: times[place] });
  }
  const length = offsets.at(-1) || 1;
  const shares = new Map(times.map((at, place) => [at, offsets[place] / length]));
  function timeAt(share) {
    const next = Math.max(
      1,
      offsets.findIndex((offset) => offset >= share * length),
    );
    const part = (share * length - offsets[next - 1]) / (offsets[next] - offsets[next - 1]);
    return times[next - 1] + (part * (times[next] - times[next - 1]) || 0);
  }
  const start = (at) => ({ left: percent(shares.get(at)) });
  const stretch = ({ at, end }) => ({
    ...start(at),
    width: percent(shares.get(end) - shares.get(at)),
  });
  return { start, stretch, folds, timeAt, isBrief: times.at(-1) - times[0] < 5 };
}

function track(call, scale, present) {
  const bar = (span) =>
    h("span.bar", {
      "data-state": span.state,
      style: scale.stretch(span),
      title: `${capital(span.state)} for ${duration(span.end - span.at)}: ${span.reason}`,
    });
  const mark = (kind, at, title, ...inside) =>
    h(`span.mark.${kind}`, { style: scale.start(at), title }, inside);
  const last = call.history.at(-1);
  function replay(at) {
    const element = mark("replay", at, repeats(call));
    const pastEnding = `calc(${scale.start(last.at).left} + 22px)`; // Or it would hide that mark.
    if (at >= last.at) element.style.left = `max(${element.style.left}, ${pastEnding})`;
    return element;
  }
  const shade = call.is_cause ? "bad" : tone(last?.state);
  const ending = (shade) => h("span", { "data-tone": shade }, icon(shade));
  return h(
    "span.track",
    scale.folds.map((fold) => h("span.fold", { style: scale.stretch(fold) })),
    spans(call, present).map(bar),
    call.attempts.slice(1).map((a) => mark("retry", a.began_at, `Attempt ${a.number}`)),
    last &&
      !["queued", "running"].includes(last.state) &&
      mark("end", last.at, `${capital(last.state)}: ${last.reason}`, ending(shade)),
    call.repeats > 0 && replay(call.repeated_at),
  );
}

export function timeline(calls, label = toolName) {
  const present = now();
  const scale = axis(calls, present);
  const tick = (share) =>
    h(
      "span",
      { style: { left: percent(share) } },
      clock(scale.timeAt(share), { exact: scale.isBrief }),
    );
  const lane = (call) =>
    h(
      "a.lane.row",
      { href: `#/calls/${call.id}`, "data-key": call.id },
      h("span.clip", label(call), h("span.unseen", `, ${call.state}`)),
      track(call, scale, present),
      h("span.dim.figure", took(call)),
    );
  const key = (sample, name) => h("span", sample, name);
  return h(
    "div.timeline",
    h("div.lane.ticks", h("span"), h("span.track", TICKS.map(tick)), h("span")),
    calls.map(lane),
    h(
      "footer.legend",
      LASTING.map((state) => key(h("span.bar", { "data-state": state }), capital(state))),
      key(h("span.mark.retry"), "Retry"),
      key(h("span.mark.replay"), "Repeat prevented"),
      scale.folds.length > 0 && key(h("span.fold"), "Long stretch, shortened"),
    ),
  );
}
