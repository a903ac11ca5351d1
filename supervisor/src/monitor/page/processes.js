// Which program started which.

/** @import {Process} from "./api.js" */
import { narrow } from "./decisions.js";
import { byId, count, make, oncePerFrame } from "./dom.js";
import { List } from "./list.js";

/** @typedef {{process: Process, depth: number, children: Branch[], isFolded: boolean}} Branch */

const MAX_INDENT = 24;

/** @type {Branch[]} */
let branches = [];
/** @type {Branch[]} */
let roots = [];

/** @type {List<Branch>} */
const list = new List(byId("processes"), {
  height: 26,
  row,
  opened({ process }) {
    narrow(process);
    byId("decisions-tab").click();
    byId("decisions").focus();
  },
});

/** @param {Branch} branch */
function row({ process, depth, children, isFolded }) {
  const fold = make("span", "fold dim", !children.length ? "" : isFolded ? "▸" : "▾");
  fold.style.marginLeft = `${Math.min(depth, MAX_INDENT) * 16}px`;
  const notes = [
    process.count > 1 && make("span", "dim", `×${process.count}`),
    process.changes > 0 && make("span", "dim", count(process.changes, "change")),
    process.connects > 0 && make("span", "dim", count(process.connects, "connection")),
    process.refusals > 0 && make("span", "block verdict", count(process.refusals, "refusal")),
    process.refused_by !== null && make("span", "block verdict", `refused: ${process.refused_by}`),
  ];
  const parts = [make("span", "pid dim", String(process.pid)), fold, make("span", "code", process.command.slice(0, 1000))];
  return make("div", "process", [...parts, ...notes.filter((note) => note !== false)]);
}

export const show = oncePerFrame(() => {
  if (byId("processes-view").hidden) return;
  /** @type {Branch[]} */
  const rows = [];
  const pending = roots.toReversed();
  for (let branch = pending.pop(); branch; branch = pending.pop()) {
    rows.push(branch);
    if (!branch.isFolded) branch.children.toReversed().forEach((child) => pending.push(child));
  }
  list.show(rows, rows.indexOf(list.items[list.cursor]));
});

export function reset() {
  [branches, roots] = [[], []];
  show();
}

/** @param {Process[]} processes New or changed, a parent before its children. */
export function add(processes) {
  for (const process of processes) {
    if (!branches[process.index]) {
      const parent = process.parent === null ? undefined : branches[process.parent];
      branches[process.index] = { process, depth: parent ? parent.depth + 1 : 0, children: [], isFolded: false };
      (parent?.children ?? roots).push(branches[process.index]);
    }
    branches[process.index].process = process;
  }
  show();
}

/** @param {boolean} [isFolded] The other way round, if it is not given. */
function fold(isFolded) {
  const branch = list.items[list.cursor];
  if (branch) branch.isFolded = isFolded ?? !branch.isFolded;
  show();
}

list.element.addEventListener("keydown", ({ key }) => {
  if (key === "ArrowLeft" || key === "ArrowRight") fold(key === "ArrowLeft");
});
list.element.addEventListener("pointerdown", ({ target }) => {
  if (/** @type {HTMLElement} */ (target).matches(".fold")) fold();
});
