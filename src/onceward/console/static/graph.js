// A plan's steps in columns, each to the right of those that it needs.

import { h } from "./dom.js";
import { icon, tone } from "./parts.js";
import { capital } from "./words.js";

const [WIDTH, HEIGHT, ACROSS, DOWN] = [176, 72, 44, 20];

function layOut(steps) {
  const byId = new Map(steps.map((step) => [step.id, step]));
  const depths = new Map();
  function depth(id) {
    if (!depths.has(id)) depths.set(id, 1 + Math.max(-1, ...byId.get(id).needs.map(depth)));
    return depths.get(id);
  }
  const columns = Map.groupBy(steps, (step) => depth(step.id));
  const tallest = Math.max(...[...columns.values()].map((column) => column.length));
  const places = new Map();
  for (const [number, column] of columns) {
    for (const [row, step] of column.entries()) {
      const y = (row + (tallest - column.length) / 2) * (HEIGHT + DOWN);
      places.set(step.id, { x: number * (WIDTH + ACROSS), y });
    }
  }
  const [width, height] = [columns.size * (WIDTH + ACROSS) - ACROSS, tallest * (HEIGHT + DOWN) - DOWN];
  return { places, width, height };
}

function arrow(from, to) {
  const [x1, y1, x2, y2] = [from.x + WIDTH, from.y + HEIGHT / 2, to.x - 2, to.y + HEIGHT / 2];
  // One that passes other columns swings out, so that it does not seem to end at a step there.
  const swing = x2 - x1 > ACROSS ? HEIGHT : 0;
  const bend = ACROSS * 0.6;
  const curve = `C${x1 + bend} ${y1 - swing} ${x2 - bend} ${y2 - swing} ${x2 - 4} ${y2}`;
  return h("path", { d: `M${x1} ${y1}${curve}h4m-5 -4l5 4l-5 4` });
}

export function graph(steps) {
  const { places, width, height } = layOut(steps);
  const size = (across, down) => ({ width: `${across}px`, height: `${down}px` });
  function box(step) {
    const { x, y } = places.get(step.id);
    return h(
      step.operation ? "a.step" : "div.step",
      {
        href: step.operation && `#/calls/${step.operation}`,
        title: step.detail,
        "data-tone": tone(step.state),
        style: { left: `${x}px`, top: `${y}px`, ...size(WIDTH, HEIGHT) },
      },
      h("strong.clip", step.id),
      h("span.dim.clip", step.tool),
      h("span.standing", icon(tone(step.state)), capital(step.state)),
    );
  }
  const arrows = steps.map((s) => s.needs.map((need) => arrow(places.get(need), places.get(s.id))));
  return h(
    "div.graph",
    h("div", { style: size(width, height) }, h("svg", { width, height }, arrows), steps.map(box)),
  );
}
