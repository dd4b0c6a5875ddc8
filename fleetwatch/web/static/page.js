// Ask the daemon every two seconds, and never pass old news off as new.

import { Refused, ask } from "./api.js";
import { drawAttention, drawJobs } from "./attention.js";
import { refreshDetail } from "./detail.js";
import { badge, byId, draw, h, setText } from "./dom.js";
import { drawFleets } from "./fleets.js";
import { drawTimeline } from "./timeline.js";
import { STATES, count, exactly, length, plain } from "./words.js";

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
    const codes = machine.findings.map((finding) => finding.code);
    const words = [machine.name, machine.id, machine.fleet, machine.private_address, machine.public_address, ...codes];
    machine.words = words.join("\n").toLowerCase();
  }
  return all.sort((a, b) => ORDER.indexOf(a.state) - ORDER.indexOf(b.state));
}

/** Why what is shown may be untrue, as a few words and their explanation. */
function doubt() {
  const age = Date.now() - heardAt;
  const shown = overview ? ` This is how things stood at ${exactly(heardAt)}, ${length(age / 1000)} ago.` : "";
  if (failure instanceof Refused) {
    if (failure.status === 401) return ["Locked out", `The token has changed. Reload to give the new one.${shown}`];
    return ["Cannot read the state", `${plain(failure.message)}${shown}`];
  }
  if (failure) return ["fleetwatch does not answer", `It has stopped, or cannot be reached from here.${shown}`];
  if (!overview) return null;
  if (age > OVERDUE + (document.hidden ? HIDDEN_PAUSE : 0)) return ["Waiting for news", shown];
  if (overview.daemon.stuck) return ["fleetwatch is stuck", `Restart it: ${overview.daemon.stuck}.`];
  if (overview.daemon.failing) return ["fleetwatch cannot watch or act", overview.daemon.failing];
  return null;
}

function drawPulse() {
  const doubted = doubt();
  const stale = (overview?.fleets ?? []).filter((fleet) => fleet.stale).map((fleet) => fleet.name);
  const [title, words] = doubted ?? (stale.length ? ["Stale", `No fresh listing of ${stale.join(", ")}.`] : []);
  const banner = byId("banner");
  banner.hidden = !title;
  // The age ticks, and a screen reader must not read out every tick.
  draw(banner, title ?? "", () => title && [h("strong", {}, `${title}. `), h("span", { "aria-live": "off" })]);
  if (title) setText(banner.lastChild, words);
  byId("main").classList.toggle("outdated", Boolean(doubted));
  byId("pulse").classList.toggle("live", Boolean(overview) && !title);
  setText(byId("pulse"), doubted ? "Not live" : title ?? (overview ? "Live" : "Connecting"));
  if (overview) drawLead(Boolean(doubted), stale.length > 0);
}

function drawLead(isDoubted, isStale) {
  const waiting = machines.filter((machine) => machine.needs_attention).length;
  const fleets = new Set(overview.problems.map((problem) => problem.fleet)).size;
  const jobs = overview.jobs.filter((job) => job.needs_attention).length;
  const parts = [[waiting, "machine"], [fleets, "fleet"], [jobs, "job"]].filter(([number]) => number);
  const all = waiting + fleets + jobs;
  const subject = new Intl.ListFormat("en").format(parts.map((part) => count(...part)));
  const headline = all ? `${subject} need${all === 1 ? "s" : ""} attention` : "Nothing needs attention";
  setText(byId("headline"), isDoubted ? `Last known: ${headline.toLowerCase()}` : headline);
  document.title = `${isDoubted || isStale ? "(stale) " : all ? `(${all}) ` : ""}fleetwatch`;

  const fit = machines.filter((machine) => machine.fit_for_work).length;
  const loads = machines.map((machine) => machine.jobs_in_flight).filter((load) => load != null);
  setText(byId("summary"), [
    `${fit.toLocaleString()} of ${count(machines.length, "machine")} ${isStale ? "known to be " : ""}fit for work`,
    loads.length && `${count(loads.reduce((sum, load) => sum + load), "job")} in flight`,
  ].filter(Boolean).join(" · "));
}

function drawFilters(found) {
  const counts = ORDER.map((state) => [state, found.filter((machine) => machine.state === state).length]);
  draw(byId("filters"), [counts, only], () =>
    counts.filter(([state, number]) => number || state === only).map(([state, number]) => {
      const onclick = () => {
        only = only === state ? null : state;
        redraw();
      };
      return h("button", { type: "button", "aria-pressed": only === state, "data-key": state, onclick },
        badge(state), h("strong", {}, number.toLocaleString()), STATES[state]);
    }));
}

function redraw() {
  drawPulse();
  if (!overview) return;
  byId("main").hidden = false;
  const sought = byId("search").value.trim().toLowerCase();
  const found = machines.filter((machine) => machine.words.includes(sought));
  const shown = only ? found.filter((machine) => machine.state === only) : found;
  drawFilters(found);
  drawAttention(overview, machines, redraw);
  drawJobs(overview.jobs);
  drawFleets(overview.fleets, shown, Boolean(sought || only), redraw);
  const changed = (machine) => Date.parse(machine.changed_at) || 0;
  drawTimeline([...shown].sort((a, b) =>
    b.needs_attention - a.needs_attention || (a.needs_attention ? 0 : changed(b) - changed(a))), redraw);
}

byId("search").addEventListener("input", redraw);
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
