// The changed files, and the diff of one.

import { call, explain } from "./api.js";
import { byId, make } from "./dom.js";
import { List } from "./list.js";

/**
 * @typedef {{key: string, name: string, kind: string}} File
 * @typedef {{lines: [string, number | null, number | null, string][], note: string}} Diff
 */

/** A write to a file that is open makes no event, so a running session is looked at again and again. */
const REFRESH_MS = 2000;
/** @type {Record<string, string>} */
const KINDS = { "+": "added", "-": "removed", "@": "hunk", "\\": "hunk" };

let session = "";
let isRunning = false;
let isListing = false;
let isStale = false;
let listNote = "";
/** What the diff shows, so that the same is not drawn twice. */
let drawn = "";

/** @type {List<File>} */
const list = new List(byId("files"), {
  height: 26,
  row: (file) => make("div", "file", [make("span", `verdict ${file.kind}`, file.kind), make("span", "code", file.name)]),
  chosen() {
    byId("diff").scrollTop = 0;
    compare();
  },
  opened: () => byId("diff").focus(),
});

/** @param {string} name @param {Diff} diff */
function draw(name, diff) {
  const notes = [listNote, diff.note].filter(Boolean);
  const content = JSON.stringify([name, notes, diff.lines]);
  if (content === drawn) return;
  drawn = content;
  const lines = diff.lines.map(([sign, old, now, text]) =>
    make("div", `line ${KINDS[sign] ?? ""}`, [
      make("span", "dim", String(old ?? "")),
      make("span", "dim", String(now ?? "")),
      make("span", "", "+-".includes(sign) ? sign : ""),
      make("span", "code", text),
    ]),
  );
  const heading = name ? [make("h2", "code", name)] : [];
  byId("diff").replaceChildren(...heading, ...notes.map((note) => make("p", "dim", note)), ...lines);
}

async function compare() {
  const [asked, file] = [session, list.items[list.cursor]];
  if (!file) return draw("", { lines: [], note: "" });
  const diff = await call(`changes/${asked}/${file.key}`).catch((error) => ({ lines: [], note: explain(error) }));
  if (asked === session && file.key === list.items[list.cursor]?.key) draw(file.name, diff);
}

export async function show() {
  isStale = true;
  if (!session || isListing || document.hidden || byId("changes-view").hidden) return;
  [isListing, isStale] = [true, false];
  const asked = session;
  /** @type {{files: File[], is_cut?: boolean, error?: string}} */
  const found = await call(`changes/${asked}`).catch((error) => ({ files: [], error: explain(error) }));
  if (asked === session) {
    const chosen = list.items[list.cursor]?.key;
    list.element.dataset.empty = found.error ?? "No file has changed.";
    listNote = found.is_cut ? `Only the first ${found.files.length} files are listed.` : "";
    list.show(found.files, Math.max(0, found.files.findIndex((file) => file.key === chosen)));
    await compare();
  }
  isListing = false;
  if (isStale) show();
}

/** @param {string} id @param {boolean} runs */
export function watch(id, runs) {
  if (id === session && runs === isRunning) return;
  if (id !== session) {
    list.element.dataset.empty = "Comparing…";
    listNote = "";
    list.show([], -1);
    compare();
  }
  [session, isRunning] = [id, runs];
  show();
}

setInterval(() => (isRunning || isStale) && !isListing && show(), REFRESH_MS);
