// When things happened: a bar for each period, which leads to its first event.

import { byId, clock, count, make, write } from "./dom.js";

const PERIODS = 96;
const element = byId("timeline");
const bars = Array.from({ length: PERIODS }, () => make("div", "", ["allow", "review", "block"].map((kind) => make("i", kind))));

/** @type {{first: number, at: number, allow: number, review: number, block: number}[]} */
let periods = [];
let cursor = -1;
/** @type {(index: number) => void} */
let jump;

/** @param {{at: number, verdict: string, quiet?: boolean}[]} events @param {(index: number) => void} chosen */
export function show(events, chosen) {
  const [start, end] = [events[0]?.at ?? NaN, events.at(-1)?.at ?? NaN];
  const length = Math.max(1, (end - start) / PERIODS);
  periods = bars.map((_, index) => ({ first: -1, at: start + index * length, allow: 0, review: 0, block: 0 }));
  jump = chosen;
  events.forEach((event, index) => {
    const period = periods[Math.max(0, Math.min(PERIODS - 1, Math.floor((event.at - start) / length) || 0))];
    if (period.first < 0) period.first = index;
    if (event.quiet || event.verdict === "allow") period.allow += 1;
    else if (event.verdict === "review") period.review += 1;
    else period.block += 1;
  });
  // By the root, so that one refusal shows beside a build's thousands of events.
  const sizes = periods.map(({ allow, review, block }) => [allow, review, block].map(Math.sqrt));
  const most = Math.max(1, ...sizes.map(([allow, review, block]) => allow + review + block));
  sizes.forEach((parts, index) =>
    parts.forEach((size, part) => {
      /** @type {HTMLElement} */ (bars[index].children[part]).style.height = size ? `max(4px, ${(size / most) * 100}%)` : "0";
    }),
  );
  write(byId("from"), clock(start));
  write(byId("until"), clock(end));
}

/** @param {number} index */
function point(index) {
  const period = periods[index];
  bars.forEach((bar, other) => bar.classList.toggle("pointed", other === index));
  const total = period && count(period.allow + period.review + period.block, "event");
  const text = period ? `${clock(period.at)}  ${total}, ${period.block} blocked` : "";
  write(byId("period"), text);
  Object.assign(element, { ariaValueNow: String(Math.max(0, index)), ariaValueText: text });
}

/** @param {number} index */
function choose(index) {
  if (!(periods[index]?.first >= 0)) return;
  cursor = index;
  point(index);
  byId("decisions-tab").click();
  jump(periods[index].first);
}

element.ariaValueMax = String(PERIODS - 1);
element.append(...bars);
point(-1);
bars.forEach((bar, index) => {
  bar.addEventListener("pointerenter", () => point(index));
  bar.addEventListener("click", () => choose(index));
});
element.addEventListener("pointerleave", () => point(-1));
element.addEventListener("blur", () => point(-1));
element.addEventListener("keydown", (event) => {
  const busy = [...periods.keys()].filter((index) => periods[index].first >= 0);
  /** @type {Record<string, number | undefined>} */
  const targets = {
    ArrowLeft: busy.findLast((index) => index < cursor || cursor < 0),
    ArrowRight: busy.find((index) => index > cursor),
    Home: busy[0],
    End: busy.at(-1),
  };
  if (!(event.key in targets)) return;
  event.preventDefault();
  choose(targets[event.key] ?? -1);
});
