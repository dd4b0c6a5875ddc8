/** Worst first. */
export const STATES = {
  move: "Needs a move",
  reboot: "Needs a reboot",
  repairing: "Repairing",
  unknown: "Unknown",
  evicted: "Evicted",
  warn: "Warning",
  healthy: "Healthy",
  off: "Off",
};

const URGENCIES = { now: "now", idle: "once idle" };

export const withUrgency = (words, urgency) => (urgency in URGENCIES ? `${words} ${URGENCIES[urgency]}` : words);

export const stateOf = ({ state, verdict, urgency, idle }) =>
  state === "healthy" && idle ? "Idle" : withUrgency(STATES[state], state === verdict && urgency);

/** What can be true of a machine in any state. Each is shown on its tile, and can be searched for. */
export const MARKS = {
  "needs approval": (machine) => machine.awaits_approval,
  "waits for idle": (machine) => machine.blocked?.code === "busy",
  "on hold": (machine) => machine.held,
  cordoned: (machine) => machine.cordoned,
  parked: (machine) => machine.parked,
  idle: (machine) => machine.idle,
  "stopped for idleness": (machine) => machine.stopped_for_idleness,
  "repeat offender": (machine) => machine.repeat_faults,
};

export const marksOf = (machine) => Object.keys(MARKS).filter((mark) => MARKS[mark](machine));

/** Whether nobody can say if it is fit for work, which is not the same as "no". */
export const isNotKnown = (machine) => ["stale", "unjudged"].includes(machine.why_unfit?.code);

export function fitness(machines) {
  const fit = machines.filter((machine) => machine.fit_for_work).length;
  const unsure = machines.filter(isNotKnown).length;
  const of = (some) => `${some.toLocaleString()} of ${count(machines.length, "machine")}`;
  if (unsure && !fit) return `Fitness for work is not known for ${of(unsure)}`;
  return `${of(fit)} fit for work${unsure ? `, ${unsure.toLocaleString()} not known` : ""}`;
}

export const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;

export function length(seconds) {
  const whole = Math.max(Math.round(seconds), 0);
  if (whole < 90) return `${whole} s`;
  if (whole < 5400) return `${Math.round(whole / 60)} min`;
  if (whole < 172800) return `${Math.round(whole / 3600)} h`;
  return `${Math.round(whole / 86400)} days`;
}

const format = (options) => new Intl.DateTimeFormat(undefined, { hourCycle: "h23", ...options }).format;
export const clock = format({ hour: "2-digit", minute: "2-digit" });
export const day = format({ month: "short", day: "numeric" });
export const exactly = format({ weekday: "short", hour: "2-digit", minute: "2-digit", second: "2-digit" });
export const dated = format({ month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });

/** Control and direction marks from a guest or a cloud could make a name read as another. */
export const plain = (text) => String(text).replace(/\s+/g, " ").replace(/[\p{Cc}\p{Cf}]/gu, "?");

export function describe(machine) {
  const load = machine.jobs_in_flight ? `${count(machine.jobs_in_flight, "job")} in flight` : "";
  const state = machine.urgency === "idle" ? stateOf(machine) : STATES[machine.state];
  const faulty = machine.gpu_verdicts.filter((verdict) => verdict && verdict !== "healthy").length;
  const gpus = faulty && machine.gpu_verdicts.length > 1 && `findings on ${faulty} of ${machine.gpu_verdicts.length} GPUs`;
  const parts = [state, gpus, load, ...marksOf(machine), machine.stale && "stale"];
  return `${plain(machine.name)}: ${parts.filter(Boolean).join(", ")}`;
}
