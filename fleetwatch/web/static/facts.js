// The top of a machine's panel: its state, any repair that waits, its findings and its GPUs.

import { row } from "./attention.js";
import { h } from "./dom.js";
import { count, dated, isNotKnown, plain, stateOf, withUrgency } from "./words.js";

const STEPS = {
  drain: "draining it", stop: "stopping it", start: "starting it", reboot: "rebooting it",
  redeploy: "moving it", replace: "replacing it", verify: "checking the new boot",
};

const when = (ts) => dated(Date.parse(ts));

const list = (pairs) =>
  h("dl.facts", {}, pairs.filter(([, value]) => value).flatMap(([name, value]) => [h("dt", {}, name), h("dd", {}, plain(value))]));

export function factsOf(machine) {
  const { awaits_approval: request, gpus } = machine;
  const findings = [...machine.findings.map(finding), ...machine.open_faults.map(openFault)];
  const since = machine.since ? `since ${when(machine.since)}` : "";
  return [
    h("div.rows", {}, row("div", {}, machine.state, stateOf(machine), since, request ? "" : machine.note)),
    request && approval(request, machine.blocked),
    list(summary(machine)),
    h("h3", {}, "Findings"),
    findings.length ? h("ul.rows", {}, findings) : h("p.quiet", {}, withoutFindings(machine)),
    gpus.length && h("h3", {}, count(gpus.length, "GPU")),
    gpus.length && h("ul.rows.gpus", {}, gpus.map(gpu)),
  ];
}

function approval({ remedy, seen, would_lose: loss, command }, blocked) {
  return h("section.request", {},
    h("strong", {}, `A ${remedy} needs your approval`),
    list([["What was seen", seen], ["You would lose", loss]]),
    h("p", {}, blocked?.code === "busy" ? "To allow it once the machine is idle, run:" : "To allow it, run:"),
    h("code.command", {}, plain(command)));
}

function summary(machine) {
  const { why_unfit: unfit, repair, hold, slurm, blocked } = machine;
  const power = [machine.power, machine.parked && "parked", machine.owed_start && "fleetwatch owes it a start"];
  return [
    ["Fit for work", unfit ? `${isNotKnown(machine) ? "Not known" : "No"}: ${unfit.reason}` : "Yes"],
    ["Jobs in flight", machine.jobs_in_flight?.toLocaleString()],
    ["Repair", repair && `${repair.remedy}: ${STEPS[repair.step] ?? repair.step}`],
    ["Waits for idle", blocked?.code === "busy" && blocked.reason],
    ["Approved by", machine.approved_by],
    ["On hold", hold && holdInWords(hold, machine.fleet)],
    ["Cordoned", machine.cordoned && "fleetwatch has asked its scheduler to give it no new work"],
    ["Drained", machine.drained && "fleetwatch has run its drain hook"],
    ["Slurm", slurm && `${slurm.node} is ${slurm.state}${slurm.reason ? ` (${slurm.reason})` : ""}`],
    ["Repeat offender", machine.repeat_faults && `${count(machine.repeat_faults, "fault")} in 30 days on this machine, one of its GPUs or its host`],
    ["Power", power.filter(Boolean).join(", ")],
    ["Fleet", `${machine.fleet} (${machine.cloud})`],
    ["Size", [machine.size, machine.spot && "spot"].filter(Boolean).join(", ")],
    ["Address", [machine.private_address, machine.public_address].filter(Boolean).join(", ")],
    ["Id", machine.id],
  ];
}

function holdInWords({ on, by, reason, until }, fleet) {
  if (on === "tag") return "It has the tag fleetwatch=hold";
  const what = on === "fleet" ? `all of fleet ${fleet}` : "it";
  return `${by} holds ${what} until ${until ? when(until) : "released"}${reason ? `: ${reason}` : ""}`;
}

/** An empty list means "none" only if a probe has looked. */
function withoutFindings({ verdict }) {
  if (!verdict) return "It is not running, so it cannot be probed.";
  return verdict === "unknown" ? "It has not been probed since it started." : "None.";
}

function withEvidence(node, key, text) {
  if (text) node.lastChild.append(h("details", { "data-key": key }, h("summary", {}, "Evidence"), h("pre", {}, text)));
  return h("li", {}, node);
}

function finding({ code, verdict, urgency, message, evidence }, at) {
  const text = Object.keys(evidence).length ? JSON.stringify(evidence, null, 2) : "";
  return withEvidence(row("div", {}, verdict, code, withUrgency(verdict, urgency), message), `${at} ${code}`, text);
}

const openFault = ({ code, message, line }) =>
  withEvidence(row("div", {}, "warn", code, "not yet known to be fixed", message), code, line && plain(line));

function gpu(card) {
  const { index, model, uuid, bus_id: bus, serial, lifetime_uncorrectable: errors, verdict, codes } = card;
  const name = uuid ? [index == null ? "GPU" : `GPU ${index}`, model].filter(Boolean).join(" · ") : "Missing GPU";
  const unread = card.has_open_fault ? "had the fault" : "state not known";
  const state = codes.join(", ") || (verdict ? "no fault found" : unread);
  const note = [errors && `${count(errors, "uncorrectable error")} in its lifetime`, uuid, bus, serial && `serial ${serial}`];
  const look = verdict ?? (card.has_open_fault ? "warn" : "unknown");
  return h("li", {}, row("div", {}, look, name, state, note.filter(Boolean).join(" · ")));
}
