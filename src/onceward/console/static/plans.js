// The runs of plans, and one run as a graph.

import { choices } from "./cards.js";
import { confirm } from "./dialog.js";
import { h } from "./dom.js";
import { graph } from "./graph.js";
import { back, badge, command, empty, facts, heading, panel, table, time, tone } from "./parts.js";
import { ask } from "./session.js";
import { timeline } from "./timeline.js";
import { undoButton } from "./undo.js";
import { number, sentence, short, withShortIds } from "./words.js";

const DRAWN = 200;
const UNEVENTFUL = ["pending", "not run", "succeeded", "skipped", "undone"];
const RUNS = { State: "state", Plan: "name", Key: "wide", Detail: "wide", Began: "figure when" };
const STEPS = { State: "state", Step: "name", Tool: "name wide", Detail: "wide" };

const ACTIONS = {
  Resume: ["resume", {}, "It goes on from where it stands. No step is made twice."],
  "Retry the undo": ["resume", { undo: "retry" }, "The undo that failed is sent anew."],
  "Skip the undo": ["resume", { undo: "skip" }, "That step's effect stays. The others are undone."],
  "Cancel run": ["cancel", {}, "No further step starts, and those that have an undo are undone."],
};

function button(run, label) {
  const [action, body, effect] = ACTIONS[label];
  const send = async () => void (await ask(`plans/${run.id}/${action}`, { body }));
  const onclick = () => confirm(`${label} now`, [h("p", run.name), h("p", effect)], send);
  return h("button", { "data-key": label, onclick }, label);
}

function buttons(run) {
  if (!run.is_open) return run.state === "succeeded" && !run.is_undo && undoButton({ id: run.id });
  const onward = run.stuck ? ["Retry the undo", "Skip the undo"] : ["Resume"];
  const labels = [...(run.need && !run.blocker ? onward : []), !run.is_stopped && "Cancel run"];
  return h(
    "div.buttons",
    labels.filter(Boolean).map((label) => button(run, label)),
  );
}

const advice = (run) => [
  h(
    "p",
    `${sentence(withShortIds(run.detail))} `,
    run.blocker && h("a", { href: `#/calls/${run.blocker}` }, "Settle that call →"),
  ),
  run.need && choices(run.need),
];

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

const cause = () => h("strong.toned", { "data-tone": "bad" }, " · the cause");

function stepRow(step) {
  const href = step.operation && `#/calls/${step.operation}`;
  const name = [h(href ? "a.row.tool" : "span.tool", { href }, step.id), step.is_cause && cause()];
  const detail = h("span.dim", { title: step.detail }, withShortIds(step.detail));
  return { key: step.id, href, cells: [badge(step.state), name, step.tool, detail] };
}

function steps(given) {
  const marked = given.steps.map((step) => ({ ...step, is_cause: step.id === given.culprit }));
  const run = { ...given, steps: marked };
  if (run.steps.length <= DRAWN) {
    return panel("Steps", null, graph(run.steps), table(STEPS, run.steps.map(stepRow)));
  }
  const open = run.steps.filter((step) => !UNEVENTFUL.includes(step.state)).slice(0, DRAWN);
  const why = `${number(run.steps.length)} steps are too many to draw. For all of them: `;
  return panel(
    "Steps",
    null,
    h("p.absent", why, command(`onceward plan show ${short(run.id)}`)),
    open.length > 0 && table(STEPS, open.map(stepRow)),
  );
}

/** A step's key is `plan/RUN/STEP`, followed by `/undo/N` or `/poll/N`. */
function stepName(call) {
  const [step, kind] = call.key.split("/").slice(2);
  return h("span.tool", step, kind && h("span.dim", ` ${kind}`));
}

/** A call may succeed and still fail its step, by `expect`. */
function withCause({ calls, steps, culprit }) {
  const failed = steps.find((step) => step.id === culprit)?.operation;
  return calls.map((call) => ({ ...call, is_cause: call.id === failed }));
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
            "onceward plan --help",
          ),
    ),
  ],
};

export const plan = {
  title: "Plan",
  load: (get, { id }) => get(`plans/${id}`),
  render: (run) => [
    back("#/plans", "Plans"),
    heading([run.name, badge(run.state)], h("code", run.id), buttons(run)),
    run.detail && h("div.notice", { "data-tone": tone(run.state) }, advice(run)),
    facts(
      ["Began", time(run.created_at)],
      ["Changed", time(run.updated_at)],
      ["Caller", run.principal],
      ["Key", run.key],
    ),
    steps(run),
    run.calls.length > 0 && panel("Timeline", null, timeline(withCause(run), stepName)),
  ],
};
