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

export const stateOf = ({ state, verdict, urgency }) => withUrgency(STATES[state], state === verdict && urgency);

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

export const idleness = (machine) => (machine.idle ? "idle" : machine.stopped_for_idleness ? "stopped for idleness" : "");

export function describe(machine) {
  const load = machine.jobs_in_flight ? `${count(machine.jobs_in_flight, "job")} in flight` : "";
  const state = machine.urgency === "idle" ? stateOf(machine) : STATES[machine.state];
  const parts = [state, idleness(machine), load, machine.held && "on hold", machine.stale && "stale"];
  return `${plain(machine.name)}: ${parts.filter(Boolean).join(", ")}`;
}
