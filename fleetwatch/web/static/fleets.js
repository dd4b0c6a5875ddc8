// Each fleet as a grid, worst first. A large one gets small tiles, and only so many at a time.

import { markList } from "./attention.js";
import { byId, draw, h, icon, more, rove } from "./dom.js";
import { count, describe, exactly, fitness, length, marksOf, plain } from "./words.js";

const MOST_NAMED = 120;
const STEP = 400;
const cards = new Map();

/** `machines` are those of `all` that match the search and the filter. */
export function drawFleets(fleets, all, machines, isDoubted, redraw) {
  const wanted = fleets.map((fleet) => {
    const card = cards.get(fleet.name) ?? cards.set(fleet.name, newCard(fleet.name)).get(fleet.name);
    const own = machines.filter((machine) => machine.fleet === fleet.name);
    card.node.classList.toggle("outdated", fleet.stale || fleet.catching_up);
    drawHeader(card, fleet, all.filter((machine) => machine.fleet === fleet.name), isDoubted);
    drawGrid(card, own);
    const nothing = fleet.totals.machines ? "No machine matches." : "No machines have been found.";
    const showMore = () => {
      card.limit += STEP;
      redraw();
    };
    draw(card.foot, [own.length, card.limit, nothing], () =>
      own.length ? more(card.limit, own.length, STEP, showMore) : h("p.quiet", {}, nothing));
    return card.node;
  });
  const parent = byId("fleets");
  const isSame = wanted.length === parent.children.length && wanted.every((node, at) => node === parent.children[at]);
  if (!isSame) parent.replaceChildren(...wanted);
}

function newCard(name) {
  const header = h("header");
  const grid = rove(h("div.grid", { role: "toolbar", "aria-label": `Machines of ${name}` }));
  const foot = h("div");
  return { node: h("section.card", {}, header, grid, foot), header, grid, foot, limit: STEP };
}

function listing(fleet, isDoubted) {
  if (fleet.age_s == null) return "never listed";
  // An age is true only while answers keep coming. A time of day stays true.
  return isDoubted ? `last known listing ${exactly(Date.parse(fleet.listed_at))}` : `listed ${length(fleet.age_s)} ago`;
}

function drawHeader(card, fleet, machines, isDoubted) {
  const listed = listing(fleet, isDoubted);
  const size = fleet.stale || fleet.catching_up || isDoubted ? count(machines.length, "machine") : fitness(machines);
  const tags = [fleet.cloud, `${fleet.mode} mode`];
  if (fleet.holds.some((hold) => !hold.machine_id)) tags.push("on hold");
  const { idle, stopped_for_idleness: stopped } = fleet.totals;
  if (idle) tags.push(`${idle.toLocaleString()} idle`);
  if (stopped) tags.push(`${stopped.toLocaleString()} stopped for idleness`);
  draw(card.header, [tags, size, listed, fleet.stale, fleet.holder], () => [
    h("h2.name", {}, fleet.name),
    ...tags.map((tag) => h("span.tag", {}, tag)),
    fleet.stale && h("span.tag.loud", {}, "stale"),
    h("span.quiet", { title: fleet.holder?.name }, `${size} · ${listed}`),
  ]);
}

function drawGrid(card, machines) {
  const shown = machines.slice(0, card.limit);
  const dense = shown.length > MOST_NAMED;
  const longest = Math.max(...shown.map((machine) => machine.name.length), 0);
  card.grid.classList.toggle("dense", dense);
  card.grid.style.setProperty("--tile", `${Math.min(Math.max(longest * 0.5 + 1.25, 6), 12)}rem`);
  draw(card.grid, shown.map((machine) => [machine.id, describe(machine), machine.jobs_in_flight, machine.gpu_verdicts]), () =>
    shown.map((machine, at) => tile(machine, dense, at === 0)));
}

function tile(machine, dense, isFirst) {
  const { id, state, jobs_in_flight: load } = machine;
  const [label, marks] = [describe(machine), marksOf(machine)];
  const attributes = {
    type: "button", tabindex: isFirst ? 0 : -1, title: label, "aria-label": label,
    "data-state": state, "data-machine": id, "data-key": id,
  };
  if (dense) return h(`button.tile${machine.held ? ".held" : marks.length ? ".marked" : ""}`, attributes, icon(state));
  // There is room for a word and a number, and "healthy" is the one word that can be left out.
  const word = state === "healthy" && load != null ? "" : state;
  const jobs = word ? load && load.toLocaleString() : count(load, "job");
  if (state === machine.verdict && machine.urgency === "idle" && !marks.includes("waits for idle")) marks.push("not urgent");
  const gpus = machine.gpu_verdicts.map((verdict) => h("span", { "data-gpu": verdict ?? "unread" }));
  return h("button.tile", attributes,
    h("span.name", {}, plain(machine.name)),
    h("span.line", {}, icon(state), word, jobs && h(word ? "span.load" : "span", {}, jobs)),
    gpus.length > 1 && h("span.cards", {}, gpus),
    markList(marks));
}
