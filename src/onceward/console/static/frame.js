// What surrounds every view: the sections, the theme, the keys and the request for a token.

import { h } from "./dom.js";
import { icon } from "./parts.js";
import { signIn, signOut, token } from "./session.js";
import { number, sentence } from "./words.js";

const THEME = "onceward-theme";
const SECTIONS = [
  ["", "Overview", "inbox"],
  ["calls", "Calls", "calls"],
  ["timeline", "Timeline", "timeline"],
  ["plans", "Plans", "plans"],
  ["agents", "Agents", "agents"],
  ["servers", "Servers", "servers"],
  ["approvals", "Approvals", "good"],
  ["conversations", "Conversations", "talk"],
  ["budgets", "Budgets", "budgets"],
];

const root = document.documentElement;
root.style.colorScheme = localStorage.getItem(THEME) ?? "";

/** Switching back to the system's theme follows the system again. */
function switchTheme() {
  const opposite = matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
  root.style.colorScheme = root.style.colorScheme === opposite ? "" : opposite;
  localStorage.setItem(THEME, root.style.colorScheme);
}

function moveAmongRows(step) {
  const rows = [...document.querySelectorAll("main a.row")];
  const place = rows.indexOf(document.activeElement);
  rows[place < 0 ? 0 : place + step]?.focus();
}

let wantsSearch = false;

let wantsRowOf = null; // The search whose first match is to get the focus.

export function focusWhatIsWanted(route, data) {
  focusSearchIfWanted();
  if (wantsRowOf !== (route.query.get("q") ?? "") || !data?.calls) return;
  if (data.calls.length || !data.isSearching) wantsRowOf = null;
  if (document.activeElement.type === "search") moveAmongRows(1);
}

/** The list on the screen may still be that of what was typed before. */
function goToFirstMatch(search) {
  if (search.value === (search.getAttribute("value") ?? "")) moveAmongRows(1);
  else wantsRowOf = search.value;
}

function focusSearchIfWanted() {
  const search = document.querySelector("input[type=search]");
  if (wantsSearch && search) search.focus();
  wantsSearch &&= !search;
}

function goToSearch() {
  wantsSearch = true;
  focusSearchIfWanted();
  if (wantsSearch) location.hash = "#/calls";
}

const KEYS = new Map([
  ["/", goToSearch],
  ["j", () => moveAmongRows(1)],
  ["k", () => moveAmongRows(-1)],
  ...SECTIONS.map(([path], place) => [String(place + 1), () => (location.hash = `#/${path}`)]),
]);

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog")) return;
  if (event.target.matches("input, select")) {
    if (event.key === "Enter" && event.target.type === "search") goToFirstMatch(event.target);
  } else if (KEYS.has(event.key)) {
    event.preventDefault();
    KEYS.get(event.key)();
  }
});

const brand = () =>
  h("a.brand", { href: "#/" }, h("img", { src: "logo.svg", alt: "" }), "Onceward");

const control = (name, picture, onclick) =>
  h("button.plain", { onclick, title: name, "aria-label": name }, icon(picture));

export const toDecide = (pulse) =>
  pulse ? pulse.counts.unknown + pulse.counts.approval + pulse.counts.others : 0;

export function frame({ section, pulse, trouble }, key, content) {
  const entry = ([path, name, picture]) =>
    h(
      "a",
      { href: `#/${path}`, "aria-current": path === section && "page" },
      icon(picture),
      name,
      path === "" && toDecide(pulse) > 0 && h("span.count", number(toDecide(pulse))),
    );
  const hint = (name, ...keys) =>
    h(
      "p",
      name,
      h(
        "span",
        keys.map((each) => h("kbd", each)),
      ),
    );
  const sight = pulse?.viewer.is_operator ? "all calls" : "your calls";
  return [
    h(
      "aside",
      brand(),
      h("nav", { "aria-label": "Sections" }, SECTIONS.map(entry)),
      h(
        "div.hints.dim",
        hint("Search", "/"),
        hint("Next, previous", "j", "k"),
        hint("Sections", "1–9"),
      ),
      h(
        "footer",
        h(
          "div.clip",
          h("strong", pulse?.viewer.name),
          h(
            "small.live",
            { "data-tone": trouble ? "bad" : "good" },
            trouble ? "Not live" : `Live, ${sight}`,
          ),
        ),
        control("Switch light and dark", "theme", switchTheme),
        control("Sign out", "leave", signOut),
      ),
    ),
    h(
      "main",
      { tabindex: -1, "data-key": key },
      trouble &&
        h("p.notice", { role: "alert", "data-tone": "bad", "data-key": "trouble" }, trouble),
      content,
    ),
  ];
}

export function signInForm(refusal) {
  function submit(event) {
    event.preventDefault();
    signIn(event.target.elements.token.value.trim().replace(/^.*#token=/, ""));
  }
  return h(
    "form.panel.gate",
    { onsubmit: submit },
    brand(),
    h("h1", "This page needs a token"),
    h(
      "p.dim",
      "Open the address that Onceward printed as it started. ",
      "If this gateway asks its callers for tokens, paste yours.",
    ),
    token() && h("p.fault", { role: "alert" }, sentence(refusal)),
    h(
      "label",
      "Token",
      h("input", {
        name: "token",
        type: "password",
        required: true,
        autocomplete: "off",
        autofocus: true,
      }),
    ),
    h("button.primary", "Open the console"),
  );
}
