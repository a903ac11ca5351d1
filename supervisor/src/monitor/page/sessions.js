// The list of sessions, the running ones first.

/** @import {Question, Session} from "./api.js" */
import { byId, clock, make } from "./dom.js";
import { List } from "./list.js";

/** @type {Set<string>} */
let asking = new Set();
/** @type {(id: string) => void} */
let choose;

/** @type {List<Session>} */
const list = new List(byId("sessions"), { height: 54, row, chosen: ({ id }) => choose(id) });

/** @param {Session} session */
function row(session) {
  const started = new Date(session.started);
  const isToday = started.toDateString() === new Date().toDateString();
  const state = asking.has(session.id) ? "asking" : session.state;
  return make("div", `session ${state}`, [
    make("b", "", session.workspace.split("/").at(-1) || "/"),
    make("span", "state", state),
    make("span", "code dim", session.command),
    make("span", "dim", isToday ? clock(started.getTime()) : started.toLocaleDateString()),
  ]);
}

/** @param {Session[]} sessions @param {string} chosen */
export function show(sessions, chosen) {
  const sorted = sessions.toSorted((a, b) => Number(b.state === "running") - Number(a.state === "running"));
  list.show(sorted, sorted.findIndex(({ id }) => id === chosen));
}

/** @param {Question[]} questions */
export function mark(questions) {
  asking = new Set(questions.map(({ session }) => session));
  list.draw();
}

/** @param {(id: string) => void} chosen */
export function onChoice(chosen) {
  choose = chosen;
}
