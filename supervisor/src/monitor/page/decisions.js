// The session's events, their filters, and the details of one.

/** @import {Event, Process} from "./api.js" */
import { byId, clock, count, define, field, make, oncePerFrame, write } from "./dom.js";
import { List } from "./list.js";
import * as timeline from "./timeline.js";

/** @typedef {Event & {at: number, text: string}} Row */

/** Browsers limit how high an element can be. */
const MAX_ROWS = 500_000;

/** @type {Row[]} */
let all = [];
let totals = { allow: 0, review: 0, block: 0 };
let dropped = 0;
let workspace = "";
/** @type {Process | undefined} */
let scope;
/** @type {Set<string>} */
const actions = new Set();

/** @type {List<Row>} */
const list = new List(byId("decisions"), { height: 26, row, chosen: detail, follows: true });

/** @param {Row} event */
function row(event) {
  const text = event.command ?? event.target;
  const isInside = event.action !== "exec" && text.startsWith(`${workspace}/`);
  return make("div", `event ${event.quiet ? "quiet" : event.verdict}`, [
    make("span", "dim", clock(event.at)),
    make("span", "verdict", event.verdict),
    make("span", "dim", event.action),
    make("span", "code", text.slice(isInside ? workspace.length + 1 : 0, 1000)),
    make("span", "dim", event.repeats ? `×${event.repeats}` : ""),
    make("span", "rule", event.rule),
  ]);
}

/** @param {Row} event */
function detail(event) {
  /** @type {[string, unknown][]} */
  const pairs = [
    [event.action, event.target],
    ["rule", event.reason ? `${event.rule}: ${event.reason}` : event.rule],
    ["to permit", event.permit],
    ["instead", event.instead],
    ["by", event.exe && `${event.exe}, process ${event.pid}, with ${event.call}`],
    ["at", event.time],
    ...Object.entries(event.details ?? {}),
  ];
  const given = pairs.filter(([, value]) => value !== undefined && value !== "");
  define(byId("details"), given.map(([label, value]) => [label, typeof value === "string" ? value : JSON.stringify(value)]));
  byId("details").hidden = false;
}

/** A question, its answer and the call each have an event, which must not count thrice. @param {Event} event */
function outcome(event) {
  if (event.quiet || event.action === "approval") return undefined;
  if (event.action === "review") return "review";
  return event.reason === undefined ? "allow" : "block";
}

/** @returns {(event: Row) => boolean} */
function filter() {
  const words = field("search").value.toLowerCase().split(" ").filter(Boolean);
  const [verdict, action] = [field("verdict").value, field("action").value];
  return (event) =>
    (!verdict || event.verdict === verdict || (verdict === "refused" && event.reason !== undefined)) &&
    (!action || event.action === action) &&
    (!scope || event.node === scope.index) &&
    words.every((word) => event.text.includes(word));
}

const summarise = oncePerFrame(() => {
  const shown = list.items.length === all.length ? "" : `${list.items.length.toLocaleString()} of `;
  write(byId("count"), `${shown}${dropped ? "the last " : ""}${count(all.length, "event")}`);
  list.element.dataset.empty = all.length ? "No decision passes the filters." : "The trail is empty, or has expired.";
  /** @type {[keyof totals, string][]} */
  const labels = [["allow", "allowed"], ["review", "asked"], ["block", "refused"]];
  byId("totals").replaceChildren(
    ...labels.map(([verdict, label]) =>
      make("span", totals[verdict] ? verdict : "", [make("b", "", totals[verdict].toLocaleString()), make("span", "dim", label)]),
    ),
  );
  timeline.show(list.items, (index) => list.choose(index));
});

function refilter() {
  byId("details").hidden = true;
  list.isFollowing = true;
  list.show(all.filter(filter()), -1);
  summarise();
}

/** Keeps to what one program did, or to none. @param {Process} [process] */
export function narrow(process) {
  scope = process;
  byId("scope").hidden = !process;
  write(byId("scope"), `Process ${process?.pid} ×`);
  refilter();
}

/** @param {string} folder The session's workspace. */
export function reset(folder) {
  [all, totals, dropped, workspace] = [[], { allow: 0, review: 0, block: 0 }, 0, folder];
  narrow();
}

/** @param {Event[]} events */
export function add(events) {
  const passes = filter();
  for (const event of events) {
    const text = `${event.command ?? event.target} ${event.rule} ${event.exe} ${event.pid}`.toLowerCase();
    const added = Object.assign(event, { at: Date.parse(event.time), text });
    all.push(added);
    if (passes(added)) list.items.push(added);
    const kind = outcome(event);
    if (kind) totals[kind] += event.repeats ?? 1;
    if (!actions.has(event.action)) byId("action").append(make("option", "", event.action));
    actions.add(event.action);
  }
  if (all.length > MAX_ROWS) {
    dropped += all.splice(0, MAX_ROWS / 10).length;
    refilter();
  }
  list.draw();
  summarise();
}

byId("filters").addEventListener("input", refilter);
byId("scope").addEventListener("click", () => {
  narrow();
  list.element.focus();
});
