// Ask the daemon every two seconds, and say so whenever what is shown may be out of date.

import { Refused, ask } from "./api.js";
import { drawAttention, drawIdle, drawJobs } from "./attention.js";
import { openMachine, refreshDetail } from "./detail.js";
import { badge, byId, draw, h, setText } from "./dom.js";
import { drawFleets } from "./fleets.js";
import { drawTimeline } from "./timeline.js";
import { MARKS, STATES, count, exactly, fitness, length, marksOf, plain } from "./words.js";

const PAUSE = 2000;
const HIDDEN_PAUSE = 30e3;
const OVERDUE = 12e3;
const ORDER = Object.keys(STATES);

let overview = null;
let machines = [];
let [tag, heardAt, failure, only, timer] = [null, 0, null, null, null];

async function poll() {
  timer = null;
  try {
    const [fleets, listing] = await Promise.all([ask("fleets"), ask("machines", tag)]);
    if (listing) [machines, tag] = [worstFirst(listing.body.machines), listing.tag];
    [overview, heardAt, failure] = [fleets.body, Date.now(), null];
  } catch (error) {
    failure = error;
  }
  timer = setTimeout(poll, document.hidden ? HIDDEN_PAUSE : PAUSE);
  redraw();
  refreshDetail();
}

function worstFirst(all) {
  for (const machine of all) {
    const { hold, slurm } = machine;
    machine.marks = marksOf(machine);
    machine.words = [
      machine.name, machine.id, machine.fleet, machine.private_address, machine.public_address,
      ...[...machine.findings, ...machine.open_faults].map((finding) => finding.code),
      ...machine.marks, hold && "held", hold?.by, hold?.reason, slurm?.node, slurm?.state,
    ].join("\n").toLowerCase();
  }
  return all.sort((a, b) => ORDER.indexOf(a.state) - ORDER.indexOf(b.state) || b.marks.length - a.marks.length);
}

const sought = () => byId("search").value.trim().toLowerCase();
const matching = (text) => machines.filter((machine) => machine.words.includes(text));
const having = (some, key) => (key ? some.filter((machine) => machine.state === key || machine.marks.includes(key)) : some);
const fleetsThatAre = (field) => (overview?.fleets ?? []).filter((fleet) => fleet[field]).map((fleet) => fleet.name);

/** Why what is shown may be untrue, as a few words and their explanation. */
function doubt() {
  const age = Date.now() - heardAt;
  const shown = overview ? ` The page shows how things were at ${exactly(heardAt)}, ${length(age / 1000)} ago.` : "";
  if (failure instanceof Refused) {
    if (failure.status === 401) return ["The token was refused", `It may have changed. Reload the page and log in again.${shown}`];
    return ["fleetwatch cannot read its state", `${plain(failure.message)}${shown}`];
  }
  if (failure) return ["fleetwatch does not answer", `It has stopped, or cannot be reached from here.${shown}`];
  if (!overview) return null;
  if (age > OVERDUE + (document.hidden ? HIDDEN_PAUSE : 0)) return ["Waiting for fleetwatch to answer", shown];
  if (overview.daemon.stuck) return ["fleetwatch is stuck", `Restart it: ${overview.daemon.stuck}.`];
  if (overview.daemon.failing) return ["fleetwatch cannot watch or act", overview.daemon.failing];
  return null;
}

/** The same for fleets whose data is old although the daemon answers. */
function lag() {
  const [stale, resumed] = [fleetsThatAre("stale"), fleetsThatAre("catching_up")];
  if (stale.length) return ["Stale", `The machines of ${stale.join(", ")} have not been listed lately, so what is shown may be out of date.`];
  if (resumed.length) return ["Catching up", `fleetwatch was not watching ${resumed.join(", ")} for a while, and is probing the machines again.`, true];
  return [];
}

function drawPulse() {
  const doubted = doubt();
  const [title, words, isExpected] = doubted ?? lag();
  const banner = byId("banner");
  banner.hidden = !title;
  banner.classList.toggle("calm", Boolean(isExpected));
  // The age ticks, and a screen reader must not read out every tick.
  draw(banner, title ?? "", () => title && [h("strong", {}, `${title}. `), h("span", { "aria-live": "off" })]);
  if (title) setText(banner.lastChild, words);
  byId("main").classList.toggle("outdated", Boolean(doubted));
  byId("pulse").classList.toggle("live", Boolean(overview) && !title);
  setText(byId("pulse"), doubted ? "Not live" : title ?? (overview ? "Live" : "Connecting"));
  if (!overview) return;
  drawLead(Boolean(doubted), fleetsThatAre("stale").length > 0);
  drawFleets(overview.fleets, machines, having(matching(sought()), only), Boolean(doubted), redraw);
}

function drawLead(isDoubted, isStale) {
  const waiting = machines.filter((machine) => machine.needs_attention).length;
  const fleets = new Set(overview.problems.map((problem) => problem.fleet)).size;
  const jobs = overview.jobs.filter((job) => job.needs_attention).length;
  const parts = [[waiting, "machine"], [fleets, "fleet"], [jobs, "job"]].filter(([number]) => number);
  const all = waiting + fleets + jobs;
  const subject = new Intl.ListFormat("en").format(parts.map((part) => count(...part)));
  const calm = fleetsThatAre("catching_up").length ? "Checking the machines again" : "Nothing needs attention";
  const headline = all ? `${subject} need${all === 1 ? "s" : ""} attention` : calm;
  setText(byId("headline"), isDoubted ? `Last known: ${headline.toLowerCase()}` : headline);
  document.title = `${isDoubted || isStale ? "(stale) " : all ? `(${all}) ` : ""}fleetwatch`;

  const loads = machines.map((machine) => machine.jobs_in_flight).filter((load) => load != null);
  setText(byId("summary"), [
    isDoubted ? `Last known: ${fitness(machines).toLowerCase()}` : fitness(machines),
    loads.length && `${count(loads.reduce((sum, load) => sum + load), "job")} in flight`,
  ].filter(Boolean).join(" · "));
}

function drawFilters(found) {
  const counts = [...ORDER, ...Object.keys(MARKS)].map((key) => [key, having(found, key).length]);
  draw(byId("filters"), [counts, only], () =>
    counts.filter(([key, number]) => number || key === only).map(([key, number]) => {
      const onclick = () => {
        only = only === key ? null : key;
        redraw();
      };
      return h("button", { type: "button", "aria-pressed": only === key, "data-key": key, onclick },
        key in STATES && badge(key), h("strong", {}, number.toLocaleString()), STATES[key] ?? key[0].toUpperCase() + key.slice(1));
    }));
}

function redraw() {
  drawPulse();
  if (!overview) return;
  byId("main").hidden = false;
  const found = matching(sought());
  const shown = having(found, only);
  drawFilters(found);
  drawAttention(overview, machines, redraw);
  drawIdle(overview, machines, redraw);
  drawJobs(overview.jobs);
  const changed = (machine) => Date.parse(machine.changed_at) || 0;
  drawTimeline([...shown].sort((a, b) =>
    b.needs_attention - a.needs_attention || (a.needs_attention ? 0 : changed(b) - changed(a))), redraw);
}

byId("search").addEventListener("input", redraw);
byId("search").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.isComposing) return;
  const shown = having(matching(sought()), only);
  // A whole name wins, or gpu-1 could never be opened in a fleet that has gpu-10.
  const meant = shown.length > 1 ? shown.filter((machine) => machine.name.toLowerCase() === sought()) : shown;
  if (meant.length !== 1) return;
  event.preventDefault();
  openMachine(meant[0].id);
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.closest("input, dialog")) return;
  event.preventDefault();
  byId("search").focus();
});
document.addEventListener("visibilitychange", () => {
  if (document.hidden || timer === null) return;
  clearTimeout(timer);
  poll();
});
setInterval(drawPulse, 1000);
poll();
