// One machine's time as a strip, and the axis and legend that explain it.

import { h } from "./dom.js";
import { clock, day, exactly, length, plain } from "./words.js";

const LEGEND = {
  up: "Up", evicted: "Evicted", faulty: "Faulty", repairing: "Repairing",
  unknown: "Not known", off: "Off", unwatched: "Not watched",
};
const DRAWN_AS = { starting: "unknown.starting", down: "off" };
const MINUTE = 60e3;
const STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720, 1440, 2880].map((minutes) => minutes * MINUTE);

const range = ({ since, until }) => [Date.parse(since), Date.parse(until)];
const lasted = (span) => (Date.parse(span.ended) - Date.parse(span.began)) / 1000;

/** A fleet that was first watched a few minutes ago should not be a sliver at the edge. */
export function zoomed(lines) {
  const starts = lines.flatMap((line) => line.spans.slice(0, 1)).map((span) => Date.parse(span.began));
  return lines.map((line) => {
    const since = Math.min(...starts, Date.parse(line.until) - 2 * MINUTE);
    return { ...line, since: new Date(since).toISOString() };
  });
}

export const legend = () =>
  Object.entries(LEGEND).map(([kind, word]) => h("li", {}, h(`span.span.${kind}`), word));

export function track(line) {
  const [since, until] = range(line);
  return h("span.track", {}, line.spans.map((span) => {
    const began = Date.parse(span.began);
    const why = span.reason ? `: ${plain(span.reason)}` : "";
    const title = `${span.state} for ${length(lasted(span))} from ${exactly(began)}${why}`;
    const node = h(`span.span.${DRAWN_AS[span.state] ?? span.state}`, { title });
    // What began a moment ago must not fall off the edge.
    node.style.left = `min(${(100 * (began - since)) / (until - since)}%, 100% - 5px)`;
    node.style.width = `${(100e3 * lasted(span)) / (until - since)}%`;
    return node;
  }));
}

/** Round times of the reader's own zone. */
export function ticks(line) {
  const [since, until] = range(line);
  const step = STEPS.find((length) => (until - since) / length <= 8);
  const zone = new Date(until).getTimezoneOffset() * MINUTE;
  const node = h("div.ticks", { "aria-hidden": "true" });
  for (let at = Math.ceil((since - zone) / step) * step + zone; at < until; at += step) {
    const tick = node.appendChild(h("span", {}, step < 1440 * MINUTE ? clock(at) : day(at)));
    tick.style.left = `${(100 * (at - since)) / (until - since)}%`;
  }
  return node;
}

function totals(line) {
  const seconds = {};
  for (const span of line.spans) seconds[span.state] = (seconds[span.state] ?? 0) + lasted(span);
  return seconds;
}

/** Of the time that it was watched and wanted on. Rounded down, so 100% means all. */
export function shareUp(line) {
  const { unwatched, off, ...wanted } = totals(line);
  const all = Object.values(wanted).reduce((sum, seconds) => sum + seconds, 0);
  return all ? `${Math.floor(100 * ((wanted.up ?? 0) / all))}%` : "";
}

export const inWords = (line) =>
  Object.entries(totals(line)).map(([state, seconds]) => `${state} ${length(seconds)}`).join(", ");
