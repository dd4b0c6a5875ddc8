// The lists at the side: what needs a person, which machines are idle, and how the jobs stand.

import { badge, byId, draw, h, more } from "./dom.js";
import { count, length, marksOf, plain, stateOf } from "./words.js";

const STEP = 20;
const JOB_STATES = { running: "healthy", done: "off", stopped: "off", failed: "move" };
const limits = { attention: 6, idle: 4 };

export function row(tag, attributes, state, name, aside, note, ...below) {
  return h(`${tag}.row`, attributes, badge(state), h("span.text", {},
    h("span.title", {}, h("span.name", {}, plain(name)), h("span.quiet", {}, aside)),
    note && h("span.note", {}, plain(note)), ...below));
}

export const markList = (marks) => marks.length && h("span.marks", {}, marks.map((mark) => h("span.mark", {}, mark)));

export function drawAttention(overview, machines, redraw) {
  const others = [
    ...overview.problems.map(({ fleet, message }) => ["warn", fleet ? `Fleet ${fleet}` : "fleetwatch", message]),
    ...overview.jobs.filter((job) => job.needs_attention).map((job) => ["warn", `Job ${job.name}`, job.note]),
  ];
  const waiting = machines.filter((machine) => machine.needs_attention);
  if (!others.length && !waiting.length) {
    const isCatchingUp = overview.fleets.some((fleet) => fleet.catching_up);
    others.push(isCatchingUp ? ["unknown", "Not known yet", ""] : ["healthy", "Nothing", ""]);
  }
  // Only a person can end the wait for an approval, so those come first.
  waiting.sort((a, b) => Boolean(b.awaits_approval) - Boolean(a.awaits_approval));
  drawList("attention", others, waiting, overview.at, redraw);
}

export function drawIdle(overview, machines, redraw) {
  const idle = machines.filter((machine) => machine.idle && !machine.needs_attention);
  byId("idle-card").hidden = !idle.length;
  drawList("idle", [], idle.sort((a, b) => Date.parse(a.since) - Date.parse(b.since)), overview.at, redraw);
}

function drawList(list, others, machines, at, redraw) {
  const shown = machines.slice(0, limits[list]).map((machine) => entry(machine, Date.parse(at)));
  const showMore = () => {
    limits[list] += STEP;
    redraw();
  };
  draw(byId(list), [shown, others, machines.length], () => [
    ...others.map(([state, name, note]) => row("div", {}, state, name, "", note)),
    ...shown.map(({ id, name, state, notes, aside, marks, command }) =>
      row("button", { type: "button", "data-machine": id, "data-key": id }, state, name, aside, "",
        notes.map((note) => h("span.note", {}, plain(note))), markList(marks), command && h("code.command", {}, plain(command)))),
    more(shown.length, machines.length, STEP, showMore),
  ].filter(Boolean).map((text) => h("li", {}, text)));
}

function entry(machine, now) {
  const { id, name, state, since, awaits_approval: request } = machine;
  const age = since && (now - Date.parse(since)) / 1000;
  const lasted = since ? ` · ${age < 90 ? "just now" : length(age)}` : "";
  // A repair's note gives only its step, so the fault goes above it.
  const fault = state === "repairing" && (machine.open_faults[0] ?? machine.findings[0]);
  const notes = request ? [request.seen, `A ${request.remedy} would lose ${request.would_lose}.`] : [fault?.message, machine.note];
  return {
    id, name, state, command: request?.command, aside: stateOf(machine) + lasted,
    notes: notes.filter((note) => note && note !== "idle"),
    marks: marksOf(machine).filter((mark) => mark !== "idle"),
  };
}

export function drawJobs(jobs) {
  byId("jobs-card").hidden = !jobs.length;
  draw(byId("jobs"), jobs, () => jobs.map((job) => {
    const state = JOB_STATES[job.state] ?? "repairing";
    const aside = job.running ? `${job.state} on ${count(job.running, "machine")}` : job.state;
    const look = job.needs_attention && state !== "move" ? "warn" : state;
    return h("li", {}, row("div", {}, look, job.name, aside, job.note));
  }));
}
