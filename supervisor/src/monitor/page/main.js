// Joins the stream to the parts of the page, and switches between sessions, views and themes.

/** @import {Question, Session} from "./api.js" */
import { follow } from "./api.js";
import * as changes from "./changes.js";
import * as decisions from "./decisions.js";
import { byId, write } from "./dom.js";
import * as processes from "./processes.js";
import * as questions from "./questions.js";
import * as sessions from "./sessions.js";

const VIEWS = ["decisions", "processes", "changes"];
const THEMES = ["system", "light", "dark"];

/** @type {Session[]} */
let known = [];
let shown = "";
/** Until the reader picks a session, the page moves on from one that has ended to one that is newer. */
let isPicked = false;
let stream = new AbortController();

/** @param {string} text */
function trouble(text) {
  write(byId("trouble"), text);
  byId("trouble").hidden = !text;
}

/** @param {Question[]} open */
function ask(open) {
  questions.show(open);
  sessions.mark(open);
}

/** @param {string} state */
function link(state) {
  write(byId("link"), state);
  document.body.dataset.link = state;
}

function describe() {
  const session = known.find(({ id }) => id === shown);
  sessions.show(known, shown);
  byId("welcome").hidden = known.length > 0;
  byId("session").hidden = !session;
  changes.watch(session?.id ?? "", session?.state === "running");
  if (!session) return;
  write(byId("command"), session.command);
  write(byId("about"), `${session.workspace} · ${session.id} · ${session.state}`);
}

/** @param {Session[]} listed */
function list(listed) {
  known = listed;
  const current = known.find(({ id }) => id === shown);
  const best = known.find(({ state }) => state === "running") ?? known[0];
  const isOutdated = !current || (!isPicked && current.state !== "running" && best.started > current.started);
  if (best && isOutdated) open(best.id);
  describe();
}

function clear() {
  decisions.reset(known.find(({ id }) => id === shown)?.workspace ?? "");
  processes.reset();
}

/** @param {string} id */
function open(id) {
  shown = id;
  clear();
  stream.abort();
  stream = new AbortController();
  follow(id, stream.signal, {
    opened() {
      link("live");
      trouble("");
      clear();
    },
    lost(isRefused) {
      link("offline");
      trouble(
        isRefused
          ? "This page has no valid token. Open the whole address that `supervise monitor` printed."
          : "The monitor does not answer, so this page is out of date and shows no questions. Trying again…",
      );
      ask([]);
      document.title = "supervise (offline)";
    },
    message(name, data) {
      if (name === "sessions") list(data);
      else if (name === "questions") ask(data);
      else if (name === "problem") trouble(data);
      else if (name === "trail") {
        decisions.add(data.events);
        processes.add(data.processes);
      }
    },
  });
}

/** @param {string} id */
function pick(id) {
  isPicked = true;
  if (id !== shown) open(id);
  describe();
}

/** @param {string} chosen */
function view(chosen) {
  for (const name of VIEWS) {
    byId(`${name}-view`).hidden = name !== chosen;
    Object.assign(byId(`${name}-tab`), { ariaSelected: String(name === chosen), tabIndex: name === chosen ? 0 : -1 });
  }
  byId("filters").hidden = chosen !== "decisions";
  processes.show();
  changes.show();
}

/** @param {string} name */
function theme(name) {
  document.documentElement.dataset.theme = name;
  write(byId("theme"), `Theme: ${name}`);
}

/** @param {string} name @param {string} id What gets the focus. */
function go(name, id) {
  view(name);
  byId(id).focus();
}

/** @type {Record<string, () => void>} */
const SHORTCUTS = {
  1: () => go("decisions", "decisions"),
  2: () => go("processes", "processes"),
  3: () => go("changes", "files"),
  "/": () => go("decisions", "search"),
  s: () => byId("sessions").focus(),
  q: questions.focus,
};

addEventListener("keydown", (event) => {
  const isTyping = /** @type {HTMLElement} */ (event.target).matches("input, select");
  if (event.key === "Enter" && event.target === byId("search")) byId("decisions").focus();
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey || !(event.key in SHORTCUTS)) return;
  event.preventDefault();
  SHORTCUTS[event.key]();
});
VIEWS.forEach((name, index) => {
  byId(`${name}-tab`).addEventListener("click", () => view(name));
  byId(`${name}-tab`).addEventListener("keydown", ({ key }) => {
    const next = VIEWS[(index + (key === "ArrowRight" ? 1 : VIEWS.length - 1)) % VIEWS.length];
    if (key === "ArrowLeft" || key === "ArrowRight") go(next, `${next}-tab`);
  });
});
byId("theme").addEventListener("click", () => {
  const next = THEMES[(THEMES.indexOf(document.documentElement.dataset.theme ?? "") + 1) % THEMES.length];
  localStorage.setItem("theme", next);
  theme(next);
});

sessions.onChoice(pick);
questions.onVisit(pick);
theme(localStorage.getItem("theme") ?? THEMES[0]);
view(VIEWS[0]);
open("");
