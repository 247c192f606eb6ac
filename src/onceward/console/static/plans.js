// The runs of plans, and one run as a graph.

import { h } from "./dom.js";
import { graph } from "./graph.js";
import { back, badge, empty, facts, heading, panel, table, time, tone } from "./parts.js";
import { timeline } from "./timeline.js";
import { number, sentence, short, withShortIds } from "./words.js";

const DRAWN = 200;
const UNEVENTFUL = ["pending", "succeeded", "skipped", "undone"];
const RUNS = { State: "state", Plan: "name", Key: "wide", Detail: "wide", Began: "figure when" };
const STEPS = { State: "state", Step: "name", Tool: "name wide", Detail: "wide" };

export function planAdvice(run) {
  const resume = `onceward plan resume ${short(run.id)}`;
  const why = run.detail && `${sentence(withShortIds(run.detail))} `;
  if (run.blocker)
    return h("p", why, h("a", { href: `#/calls/${run.blocker}` }, "Settle that call →"));
  if (run.stuck)
    return h("p", why, "Put it right, then: ", h("code", `${resume} --retry-undo|--skip-undo`));
  return h("p", why, run.state === "paused" && ["To go on: ", h("code", resume)]);
}

function runRow(run) {
  const href = `#/plans/${run.id}`;
  const name = h("a.row.tool", { href }, run.name);
  const detail = h("span.dim", withShortIds(run.detail));
  return {
    key: run.id,
    href,
    cells: [badge(run.state), name, run.key, detail, time(run.created_at)],
  };
}

function stepRow(step) {
  const href = step.operation && `#/calls/${step.operation}`;
  const name = h(href ? "a.row.tool" : "span.tool", { href }, step.id);
  const detail = h("span.dim", { title: step.detail }, withShortIds(step.detail));
  return { key: step.id, href, cells: [badge(step.state), name, step.tool, detail] };
}

function steps(run) {
  if (run.steps.length <= DRAWN) {
    return panel("Steps", null, graph(run.steps), table(STEPS, run.steps.map(stepRow)));
  }
  const open = run.steps.filter((step) => !UNEVENTFUL.includes(step.state)).slice(0, DRAWN);
  const command = h("code", `onceward plan show ${short(run.id)}`);
  const why = `${number(run.steps.length)} steps are too many to draw. For all of them: `;
  return panel(
    "Steps",
    null,
    h("p.absent", why, command),
    open.length > 0 && table(STEPS, open.map(stepRow)),
  );
}

/** A step's key is `plan/RUN/STEP`, followed by `/undo/N` or `/poll/N`. */
function stepName(call) {
  const [step, kind] = call.key.split("/").slice(2);
  return h("span.tool", step, kind && h("span.dim", ` ${kind}`));
}

export const plans = {
  title: "Plans",
  load: (get) => get("plans"),
  render: ({ plans }) => [
    heading("Plans", "Calls that run as one, and are undone together if a step fails."),
    h(
      "div.panel",
      plans.length
        ? table(RUNS, plans.map(runRow))
        : empty(
            "plans",
            "No plan has run yet",
            "Each run appears here as a graph of its steps.",
            "onceward plan run FILE",
          ),
    ),
  ],
};

export const plan = {
  title: "Plan",
  load: (get, { id }) => get(`plans/${id}`),
  render: (run) => [
    back("#/plans", "Plans"),
    heading([run.name, badge(run.state)], h("code", run.id)),
    run.detail && h("div.notice", { "data-tone": tone(run.state) }, planAdvice(run)),
    facts(
      ["Began", time(run.created_at)],
      ["Changed", time(run.updated_at)],
      ["Caller", run.principal],
      ["Key", run.key],
    ),
    steps(run),
    run.calls.length > 0 && panel("Timeline", null, timeline(run.calls, stepName)),
  ],
};
