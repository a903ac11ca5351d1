// Joins the stream to the parts of the page, and switches between sessions, views and themes.

/** @import {Question, Session} from "./api.js" */
import { dialog } from "./actions.js";
import { follow } from "./api.js";
import * as changes from "./changes.js";
import * as decisions from "./decisions.js";
import { byId, path, write } from "./dom.js";
import { enter, recall, remember } from "./place.js";
import * as processes from "./processes.js";
import * as questions from "./questions.js";
import * as sessions from "./sessions.js";
import { tabs } from "./tabs.js";
import * as team from "./team.js";

const VIEWS = ["decisions", "processes", "changes"];
const THEMES = ["system", "light", "dark"];
/** After this many failed tries, the monitor has more likely ended than stumbled. */
const PATIENT_TRIES = 2;

/** @type {Session[]} */
let known = [];
/** The key of the session in view. With none, a collector's monitor shows the reports on all sessions. */
let shown = "";
/** Until the reader picks a session, the page moves on from one that has ended to one that is newer. */
let isPicked = false;
/** The collector's directory, if the monitor shows one. @type {string | null} */
let collector = null;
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
  const session = known.find(({ key }) => key === shown);
  const wasHidden = byId("team").hidden;
  sessions.show(known, shown);
  byId("welcome").hidden = known.length > 0 || collector !== null;
  byId("session").hidden = !session;
  byId("team").hidden = collector === null || shown !== "";
  byId("everyone").ariaPressed = String(!byId("team").hidden);
  if (wasHidden) team.load();
  decisions.watch(session);
  changes.watch(collector === null ? session : undefined);
  if (!session) return;
  const state = session.status === null ? session.state : `ended with status ${session.status}`;
  write(byId("command"), session.command);
  byId("where").replaceChildren(path(session.workspace));
  write(byId("which"), [session.owner, session.id, state].filter(Boolean).join(" · "));
  byId("marks").replaceChildren(...sessions.marks(session));
}

/** @param {Session[]} listed */
function list(listed) {
  known = listed;
  // The first stream names no session, since the one that is remembered may be gone.
  const remembered = !shown && known.find(({ key }) => key === recall("session"));
  const current = known.find(({ key }) => key === shown);
  const best = known.find(({ state }) => state === "running") ?? known[0];
  const isOutdated = !current || (!isPicked && current.state !== "running" && best.started > current.started);
  if (remembered) {
    isPicked = recall("picked") === remembered.key;
    open(remembered.key);
  } else if (collector !== null) {
    if (shown && !current) open("");
  } else if (best && isOutdated) open(best.key);
  describe();
}

/** @param {string | null} directory */
function source(directory) {
  collector = directory;
  write(byId("directory"), directory ?? "");
  byId("everyone").hidden = directory === null;
  byId("changes-tab").hidden = directory !== null;
  if (directory !== null && !byId("changes-view").hidden) view(VIEWS[0]);
}

/** @param {boolean} isRefused @param {number} tries */
function whyOffline(isRefused, tries) {
  if (isRefused) return "This page has no valid token. Each start of `supervise monitor` prints a new address: open all of it.";
  const stale = "so this page is out of date and shows no questions.";
  if (tries < PATIENT_TRIES) return `The monitor does not answer, ${stale} Trying again…`;
  return `The monitor has ended or cannot be reached, ${stale} If you start it again, open the new address that it prints.`;
}

function clear() {
  decisions.reset();
  processes.reset();
}

/** @param {string} key */
function open(key) {
  if (key || shown) remember("session", key);
  shown = key;
  clear();
  stream.abort();
  stream = new AbortController();
  follow(key, stream.signal, {
    opened() {
      link("live");
      trouble("");
      clear();
    },
    lost(isRefused, tries) {
      link("offline");
      trouble(whyOffline(isRefused, tries));
      questions.forget();
      ask([]);
      document.title = "supervise (offline)";
    },
    message(name, data) {
      if (name === "source") source(data.collector);
      else if (name === "sessions") list(data);
      else if (name === "questions") ask(data);
      else if (name === "problem") trouble(data);
      else if (name === "trail") {
        decisions.add(data.events);
        processes.add(data.processes, data.events);
      }
    },
  });
}

/** @param {string} key */
function pick(key) {
  isPicked = true;
  remember("picked", key);
  if (key !== shown) open(key);
  describe();
}

const view = tabs(VIEWS, (chosen) => {
  for (const name of VIEWS) {
    byId(`${name}-view`).hidden = name !== chosen;
    byId(`${name}-tools`).hidden = name !== chosen;
  }
  remember("view", chosen);
  processes.show();
  changes.show();
});

/** @param {string} name */
function theme(name) {
  document.documentElement.dataset.theme = name;
  write(byId("theme"), `Theme: ${name}`);
}

/** @param {string} name @param {string} id What gets the focus. */
function go(name, id) {
  if (byId(`${name}-tab`).hidden) return;
  view(name);
  byId(id).focus();
}

function search() {
  if (!byId("team").hidden) byId("team-search").focus();
  else if (!byId("processes-view").hidden) byId("process-search").focus();
  else go("decisions", "search");
}

/** @type {Record<string, () => void>} */
const SHORTCUTS = {
  1: () => go("decisions", "decisions"),
  2: () => go("processes", "processes"),
  3: () => go("changes", "files"),
  "/": search,
  s: () => byId("sessions").focus(),
  q: questions.focus,
};

addEventListener("keydown", (event) => {
  const target = /** @type {HTMLElement} */ (event.target);
  const filtered = target.matches("input") && target.getAttribute("aria-controls");
  if (filtered && event.key === "Enter") byId(filtered).focus();
  if (filtered && event.key === "Escape") enter(target.id, "");
  const isBusy = dialog.open || target.matches("input, select");
  if (isBusy || event.ctrlKey || event.metaKey || event.altKey || !(event.key in SHORTCUTS)) return;
  event.preventDefault();
  SHORTCUTS[event.key]();
});
byId("theme").addEventListener("click", () => {
  const next = THEMES[(THEMES.indexOf(document.documentElement.dataset.theme ?? "") + 1) % THEMES.length];
  localStorage.setItem("theme", next);
  theme(next);
});
byId("everyone").addEventListener("click", () => pick(""));
// A landing is a newer session, to which the page would otherwise move on.
byId("agree").addEventListener("click", () => pick(shown));

sessions.onChoice(pick);
questions.onVisit(pick);
team.onVisit((session, words) => {
  pick(session);
  ["verdict", "kind"].forEach((id) => enter(id, ""));
  enter("search", words);
  go("decisions", "decisions");
});
theme(localStorage.getItem("theme") ?? THEMES[0]);
view(VIEWS.includes(recall("view")) ? recall("view") : VIEWS[0]);
open("");
