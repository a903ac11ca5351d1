// Puts one open question at a time to the reader.

/** @import {Question} from "./api.js" */
import { call, explain } from "./api.js";
import { byId, define, make, write } from "./dom.js";

/** Nothing can be allowed until the question has been in view for this long, with no key or click. */
const QUIET_MS = 700;
const OUTCOME_MS = 6000;
const panel = byId("question");

/** @type {Question[]} */
let open = [];
/** @type {Question | undefined} */
let current;
/** @type {Element | null} */
let focusedBefore = null;
let isArmed = false;
let isSending = false;
let arming = 0;
let clearing = 0;

const buttons = () => [...byId("choices").querySelectorAll("button")];

/** @param {boolean} armed */
function setArmed(armed) {
  isArmed = armed;
  panel.dataset.armed = String(armed);
  const [deny, ...others] = buttons();
  if (!armed && others.some((button) => button === document.activeElement)) deny.focus();
  others.forEach((button) => (button.disabled = !armed));
}

function disarm() {
  clearTimeout(arming);
  setArmed(false);
  if (current && !document.hidden) arming = setTimeout(() => setArmed(true), QUIET_MS);
}

/** @param {string} text */
function tell(text) {
  write(byId("outcome"), text);
  clearTimeout(clearing);
  clearing = setTimeout(() => write(byId("outcome"), ""), OUTCOME_MS);
}

/** @param {Question} question @param {[string, string]} choice */
async function answer(question, [choice, label]) {
  if (isSending) return;
  isSending = true;
  try {
    await call("answer", { id: question.id, choice });
    tell(`${label}: ${question.fields[0].join(" ")}`);
  } catch (error) {
    tell(`Not taken: ${explain(error)}`);
  }
  isSending = false;
}

function tick() {
  if (!current) return;
  const seconds = Math.max(0, Math.round((Date.parse(current.expires) - Date.now()) / 1000));
  write(byId("left"), `denied in ${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`);
  const isCut = byId("fields").scrollHeight > byId("fields").clientHeight + 1;
  const hint = current.choices.length ? "Esc denies" : "Only the remote approver can answer.";
  write(byId("hint"), isCut ? `There is more: scroll to read it all. ${hint}` : hint);
  byId("hint").classList.toggle("urgent", isCut);
}

export function focus() {
  buttons()[0]?.focus();
}

/** @param {Question | undefined} question */
function put(question) {
  const hadFocus = panel.contains(document.activeElement);
  if (!hadFocus) focusedBefore = document.activeElement;
  current = question;
  panel.hidden = !question;
  define(byId("fields"), question?.fields ?? []);
  byId("fields").scrollTop = 0;
  byId("choices").replaceChildren();
  question?.choices.forEach((choice) => {
    const button = make("button", "", choice[1]);
    button.addEventListener("click", () => answer(question, choice));
    byId("choices").append(button);
  });
  disarm();
  if (question?.choices.length) focus();
  else if (hadFocus && focusedBefore instanceof HTMLElement) focusedBefore.focus();
}

/** @param {Question[]} questions */
export function show(questions) {
  const isNew = (/** @type {Question} */ question) => !open.some(({ id }) => id === question.id);
  const answerable = questions.filter(({ choices }) => choices.length);
  const kept = questions.find(({ id }) => id === current?.id);
  // What is being read stays, unless it cannot be answered here and a new one can.
  const next = kept?.choices.length ? kept : (answerable.find((question) => !kept || isNew(question)) ?? kept ?? questions[0]);
  open = questions;
  if (next?.id !== current?.id) put(next);
  document.title = open.length ? `(${open.length}) supervise` : "supervise";
  write(byId("asking"), open.length > 1 ? `${open.length} questions wait for an answer` : "A session waits for an answer");
  write(byId("next"), "Next question");
  byId("next").hidden = open.length < 2;
  tick();
}

/** @param {(session: string) => void} visit */
export function onVisit(visit) {
  byId("visit").addEventListener("click", () => current && visit(current.session));
}

byId("next").addEventListener("click", () => {
  put(open[(open.findIndex(({ id }) => id === current?.id) + 1) % open.length]);
  tick();
});

addEventListener(
  "keydown",
  (event) => {
    if (!current?.choices.length) return;
    if (event.key === "Escape") {
      event.preventDefault();
      if (!event.repeat) answer(current, current.choices[0]);
    } else if (!isArmed) {
      // Whoever is still typing has not read it.
      disarm();
      if (panel.contains(document.activeElement) && !event.ctrlKey && !event.metaKey) {
        event.preventDefault();
        event.stopPropagation();
      }
    }
  },
  true,
);
addEventListener("pointerdown", () => isArmed || disarm(), true);
// The click that brings the window forward is not meant for a button.
addEventListener("focus", disarm);
document.addEventListener("visibilitychange", disarm);
setInterval(tick, 500);
