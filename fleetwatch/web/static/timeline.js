// A lane for each machine. Only those on show are asked for.

import { ask } from "./api.js";
import { byId, draw, h, icon, more, rove } from "./dom.js";
import { inWords, legend, shareUp, ticks, track, zoomed } from "./spans.js";
import { plain } from "./words.js";

const WINDOWS = { "15m": "15 min", "1h": "1 h", "12h": "12 h", "24h": "24 h", "7d": "7 days" };
const STEP = 30;
const KEPT_FOR = 15e3;

let lines = new Map();
let [last, limit, asked, askedAt, failure] = ["12h", 15, "", 0, ""];

byId("legend").append(...legend());
rove(byId("lanes"));

export async function fetchLines(ids) {
  const query = new URLSearchParams([["last", last], ...ids.map((id) => ["id", id])]);
  const { since, until, machines } = (await ask(`timeline?${query}`)).body;
  return machines.map((line) => ({ ...line, since, until }));
}

export function drawTimeline(machines, redraw) {
  const shown = machines.slice(0, limit);
  const choose = (change) => () => {
    change();
    redraw();
  };
  draw(byId("windows"), last, () => Object.entries(WINDOWS).map(([key, words]) =>
    h("button", { type: "button", "data-key": key, "aria-pressed": key === last, onclick: choose(() => (last = key)) }, words)));
  const longest = Math.max(...shown.map((machine) => machine.name.length), 0);
  byId("lanes").parentNode.style.setProperty("--names", `${Math.min(longest * 0.5 + 1.75, 15)}rem`);
  const [any] = lines.values();
  draw(byId("axis"), any?.until, () => any && h("div.axis", {}, h("span"), ticks(any), h("span.share", {}, "Up")));
  draw(byId("lanes"), shown.map(({ id, name, state }) => [id, name, state, lines.get(id)?.until]), () => shown.map(lane));
  draw(byId("lanes-foot"), [limit, machines.length, failure], () => [
    failure && h("p.foot", {}, failure),
    more(limit, machines.length, STEP, choose(() => (limit += STEP))),
  ]);
  refresh(shown, redraw);
}

async function refresh(shown, redraw) {
  const question = JSON.stringify([last, shown.map(({ id, state }) => [id, state])]);
  const [any] = lines.values();
  const isLong = any && Date.parse(any.until) - Date.parse(any.since) > 1800e3;
  const keptFor = isLong ? KEPT_FOR : KEPT_FOR / 5;
  if (question === asked && Date.now() - askedAt < keptFor) return;
  [asked, askedAt] = [question, Date.now()];
  const found = [];
  try {
    for (let start = 0; start < shown.length && question === asked; start += STEP) {
      found.push(...(await fetchLines(shown.slice(start, start + STEP).map((machine) => machine.id))));
    }
    if (question !== asked) return;
    [lines, failure] = [new Map(zoomed(found).map((line) => [line.id, line])), ""];
  } catch {
    failure = "The timeline could not be updated.";
  }
  redraw();
}

function lane({ id, name, state }, at) {
  const line = lines.get(id);
  const attributes = {
    type: "button", tabindex: at ? -1 : 0, "data-machine": id, "data-key": id,
    "aria-label": `${plain(name)}: ${line ? inWords(line) : "no timeline"}`,
  };
  return h("button.lane", attributes,
    h("span.who", { "data-state": state }, icon(state), h("span.name", {}, plain(name))),
    line ? track(line) : h("span"),
    h("span.share", {}, line && shareUp(line)));
}
