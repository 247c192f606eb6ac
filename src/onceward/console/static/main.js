// Finds the view that the address names, and keeps it up to date.
//
// A view has a `title`, `load(get, route, show)` and `render(data, route)`.

import { agent, agents } from "./agents.js";
import { approvals } from "./approvals.js";
import { budgets } from "./budgets.js";
import { call } from "./call.js";
import { calls, timelines } from "./calls.js";
import { conversations } from "./conversations.js";
import { closeDialogs } from "./dialog.js";
import { h, update } from "./dom.js";
import { focusWhatIsWanted, frame, signInForm, toDecide } from "./frame.js";
import { overview } from "./overview.js";
import { empty, setFlags } from "./parts.js";
import { plan, plans } from "./plans.js";
import { servers } from "./servers.js";
import { Refusal, ask, takeTokenFromAddress } from "./session.js";
import { setClock } from "./words.js";

const [PAUSE, LONGEST_PAUSE] = [1000, 15000];
const LISTS = new Map(
  Object.entries({
    ...{ "": overview, calls, timeline: timelines, plans, agents, servers },
    ...{ approvals, conversations, budgets },
  }),
);
const DETAILS = new Map(Object.entries({ calls: call, plans: plan, agents: agent, approvals }));

const nowhere = (why) => ({
  title: "Not found",
  load: async () => ({}),
  render: () => h("div.panel", empty("search", "Not found", why)),
});

const app = document.getElementById("app");
let visit = new AbortController();
let shown = {};

function currentRoute() {
  const [, section, id, query] = location.hash.match(/^#?\/?([^/?]*)\/?([^?]*)\??(.*)$/s);
  const view = (id ? DETAILS : LISTS).get(section) ?? nowhere("The console has no such page.");
  return { section, id: encodeURIComponent(id), query: new URLSearchParams(query), view };
}

function draw({ route, data, pulse, trouble }) {
  const key = `${route.section}/${route.id}`;
  const isNew = app.querySelector("main")?.dataset.key !== key;
  const content = data && route.view.render(data, { ...route, pulse });
  update(app, h("div", frame({ section: route.section, pulse, trouble }, key, content)));
  document.title = `${toDecide(pulse) ? `(${toDecide(pulse)}) ` : ""}${route.view.title} · Onceward`;
  if (isNew) {
    app.querySelector("main").focus();
    scrollTo(0, 0);
  }
  focusWhatIsWanted(route, data);
}

async function watch() {
  visit.abort();
  const { signal } = (visit = new AbortController());
  takeTokenFromAddress();
  const route = currentRoute();
  const get = (path) => ask(path, { signal });
  const show = (changes) =>
    signal.aborted || draw((shown = { ...shown, trouble: null, ...changes }));
  let data;
  while (!signal.aborted) {
    const began = performance.now();
    try {
      const pulse = await get("pulse");
      setClock(pulse.now);
      setFlags(pulse.viewer.flags);
      if (!data?.isStill)
        data = await route.view.load(get, route, (part) => show({ route, pulse, data: part }));
      show({ route, pulse, data });
    } catch (error) {
      if (signal.aborted) return;
      if (error.status === 401) {
        shown = {}; // The next token may be someone else's.
        closeDialogs();
        return update(app, h("div", signInForm(error.message)));
      }
      if (error.status === 404)
        return show({ route: { ...route, view: nowhere(`${error.message}.`) }, data: {} });
      const trouble =
        error instanceof Refusal ? error.message : "The console's server cannot be reached";
      const isElsewhere = shown.route?.view !== route.view || shown.route.id !== route.id;
      show({ trouble: `${trouble}. Trying again.`, ...(isElsewhere && { route, data: null }) });
    }
    // A costly view, or one in the background, asks less often: a gateway may share the server.
    const pause = document.hidden
      ? LONGEST_PAUSE
      : Math.max(PAUSE, 3 * (performance.now() - began));
    await new Promise((resume) => setTimeout(resume, Math.min(pause, LONGEST_PAUSE)));
  }
}

addEventListener("hashchange", watch);
addEventListener("refresh", watch);
document.addEventListener(
  "visibilitychange",
  () => document.hidden || shown.data?.isStill || watch(),
);
watch();
