// What needs a person, and how the jobs stand.

import { badge, byId, draw, h, more } from "./dom.js";
import { count, length, plain, stateOf } from "./words.js";

const STEP = 20;
const JOB_STATES = { running: "healthy", done: "off", stopped: "off", failed: "move" };
let limit = 6;

export function row(tag, attributes, state, name, aside, note) {
  return h(`${tag}.row`, attributes, badge(state), h("span.text", {},
    h("span.title", {}, h("span.name", {}, plain(name)), h("span.quiet", {}, aside)),
    note && h("span.note", {}, plain(note))));
}

export function drawAttention(overview, machines, redraw) {
  const now = Date.parse(overview.at);
  const waiting = machines.filter((machine) => machine.needs_attention);
  const shown = waiting.slice(0, limit).map((machine) => {
    const { id, name, state, note, since } = machine;
    const age = since && (now - Date.parse(since)) / 1000;
    const lasted = since ? ` · ${age < 90 ? "just now" : length(age)}` : "";
    return { id, name, state, note, aside: stateOf(machine) + lasted };
  });
  const others = [
    ...overview.problems.map((problem) => [`Fleet ${problem.fleet}`, problem.message]),
    ...overview.jobs.filter((job) => job.needs_attention).map((job) => [`Job ${job.name}`, job.note]),
  ];
  const showMore = () => {
    limit += STEP;
    redraw();
  };
  draw(byId("attention"), [shown, others, waiting.length], () => [
    ...others.map(([name, note]) => row("div", {}, "warn", name, "", note)),
    ...shown.map(({ id, name, state, note, aside }) =>
      row("button", { type: "button", "data-machine": id, "data-key": id }, state, name, aside, note)),
    !others.length && !shown.length && row("div", {}, "healthy", "Nothing", "", ""),
    more(shown.length, waiting.length, STEP, showMore),
  ].filter(Boolean).map((text) => h("li", {}, text)));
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
