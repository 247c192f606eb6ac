// A plan's steps in columns, each to the right of those that it needs.

import { h } from "./dom.js";
import { stateIcon, tone } from "./parts.js";
import { capital } from "./words.js";

const [WIDTH, HEIGHT, ACROSS, DOWN] = [168, 72, 40, 20];

/** Each step with its column, and with only the needs that no other of its needs implies. */
function ranked(steps) {
  const byId = new Map(steps.map((step) => [step.id, step]));
  const done = new Map();
  function rank(id) {
    if (done.has(id)) return done.get(id);
    const step = byId.get(id);
    const before = step.needs.map(rank);
    const implied = new Set(before.flatMap((need) => need.ancestors));
    done.set(id, {
      ...step,
      column: 1 + Math.max(-1, ...before.map((need) => need.column)),
      needs: step.needs.filter((need) => !implied.has(need)),
      ancestors: [...new Set([...implied, ...step.needs])],
    });
    return done.get(id);
  }
  return steps.map((step) => rank(step.id)).sort((a, b) => a.column - b.column);
}

function layOut(steps) {
  const columns = Map.groupBy(steps, (step) => step.column);
  const tallest = Math.max(...[...columns.values()].map((column) => column.length));
  const places = new Map();
  // A step stands level with what it needs, so that few arrows cross.
  const level = ({ needs }) => needs.reduce((sum, id) => sum + places.get(id).y / needs.length, 0);
  for (const [number, column] of columns) {
    column.sort((a, b) => level(a) - level(b));
    for (const [row, step] of column.entries()) {
      const y = (row + (tallest - column.length) / 2) * (HEIGHT + DOWN);
      places.set(step.id, { x: number * (WIDTH + ACROSS), y });
    }
  }
  const [width, height] = [
    columns.size * (WIDTH + ACROSS) - ACROSS,
    tallest * (HEIGHT + DOWN) - DOWN,
  ];
  return { places, width, height };
}

function arrow(from, to) {
  const [x1, y1, x2, y2] = [from.x + WIDTH, from.y + HEIGHT / 2, to.x - 2, to.y + HEIGHT / 2];
  // One that passes other columns swings out, so that it does not seem to end at a step there.
  const swing = x2 - x1 > ACROSS ? 1.1 * HEIGHT : 0;
  const bend = ACROSS * 0.6;
  const curve = `C${x1 + bend} ${y1 - swing} ${x2 - bend} ${y2 - swing} ${x2 - 4} ${y2}`;
  return h("path", { d: `M${x1} ${y1}${curve}h4m-5 -4l5 4l-5 4` });
}

export function graph(given) {
  const steps = ranked(given);
  const { places, width, height } = layOut(steps);
  const size = (across, down) => ({ width: `${across}px`, height: `${down}px` });
  function box(step) {
    const { x, y } = places.get(step.id);
    return h(
      step.operation ? "a.step" : "div.step",
      {
        href: step.operation && `#/calls/${step.operation}`,
        title: step.detail,
        "data-tone": step.is_cause ? "bad" : tone(step.state),
        style: { left: `${x}px`, top: `${y}px`, ...size(WIDTH, HEIGHT) },
      },
      h("strong.clip", step.id),
      h("span.dim.clip", step.tool),
      step.is_cause && step.state !== "failed"
        ? h("span.standing", stateIcon("failed"), `Failed, ${step.state}`)
        : h("span.standing", stateIcon(step.state), capital(step.state)),
    );
  }
  const arrows = steps.map((s) => s.needs.map((need) => arrow(places.get(need), places.get(s.id))));
  return h(
    "div.graph",
    h("div", { style: size(width, height) }, h("svg", { width, height }, arrows), steps.map(box)),
  );
}
