// One machine's findings and history. It is named in the URL, so that it can be passed on.

import { Refused, ask } from "./api.js";
import { row } from "./attention.js";
import { byId, draw, h, setText } from "./dom.js";
import { legend, ticks, track, zoomed } from "./spans.js";
import { fetchLines } from "./timeline.js";
import { dated, exactly, plain, stateOf, withUrgency } from "./words.js";

const dialog = byId("detail");
const [notice, facts, strip, events] = [h("div"), h("div"), h("div"), h("div")];
const chosen = () => new URLSearchParams(location.hash.slice(1)).get("machine");
let opener = null;
let asking = null;

byId("detail-body").append(notice, facts, strip, events);
byId("close").addEventListener("click", () => dialog.close());
dialog.addEventListener("click", ({ target }) => target === dialog && dialog.close());
dialog.addEventListener("close", () => {
  if (dialog.open) return;
  if (chosen()) history.replaceState(null, "", location.href.split("#")[0]);
  // The button that opened it may have been redrawn since.
  const buttons = opener?.within.querySelectorAll("[data-machine]") ?? [];
  [...buttons].find((button) => button.dataset.machine === opener.id)?.focus();
});
document.addEventListener("click", ({ target }) => {
  const id = target.closest("[data-machine]")?.dataset.machine;
  if (id === undefined) return;
  opener = { id, within: target.closest(".card") };
  location.hash = new URLSearchParams({ machine: id });
});
addEventListener("hashchange", followUrl);
followUrl();

function followUrl() {
  if (!chosen()) return dialog.close();
  setText(byId("detail-title"), "Machine");
  for (const part of [notice, facts, strip, events]) draw(part, null, () => []);
  if (!dialog.open) dialog.showModal();
  refreshDetail();
}

export async function refreshDetail() {
  const id = chosen();
  if (!id || id === asking) return;
  asking = id;
  try {
    const [{ body }, [line]] = await Promise.all([ask(`machines/${encodeURIComponent(id)}`), fetchLines([id]).then(zoomed)]);
    if (id === chosen()) drawMachine(body, line);
  } catch (error) {
    const why = error instanceof Refused ? error.message : "fleetwatch does not answer, so this may be out of date.";
    if (id === chosen()) warn(why);
  } finally {
    asking = null;
  }
}

function warn(text) {
  dialog.classList.toggle("outdated", Boolean(text));
  draw(notice, text, () => text && h("p.banner", { role: "alert" }, plain(text)));
}

function drawMachine({ events: entries, ...machine }, line) {
  setText(byId("detail-title"), plain(machine.name));
  warn(machine.stale ? "It has not been watched lately, so this may be out of date." : "");
  draw(facts, machine, () => [
    h("div.rows", {}, row("div", {}, machine.state, stateOf(machine), "", machine.note)),
    h("dl.facts", {}, factsOf(machine).flatMap(([name, value]) => [h("dt", {}, name), h("dd", {}, plain(value))])),
    h("h3", {}, "Findings"),
    machine.findings.length ? h("ul.rows", {}, machine.findings.map(finding)) : h("p.quiet", {}, "None."),
  ]);
  draw(strip, line, () => line && [h("h3", {}, "Timeline"), ticks(line), track(line), h("ul.legend", {}, legend())]);
  draw(events, entries, () => [
    h("h3", {}, "History, latest first"),
    entries.length ? h("ol.history", {}, entries.map(event).reverse()) : h("p.quiet", {}, "Nothing has happened to it."),
  ]);
}

function factsOf(machine) {
  const marks = ["held", "parked", "drained", "owed_start"].filter((mark) => machine[mark]);
  return [
    ["Give it work", machine.stale ? "not known" : machine.fit_for_work ? "yes" : "no"],
    ["Jobs in flight", machine.jobs_in_flight?.toLocaleString()],
    ["Repair", machine.repair && `${machine.repair.remedy}, at its ${machine.repair.step} step`],
    ["Power", [machine.power, ...marks].join(", ").replace("owed_start", "owed a start")],
    ["Fleet", `${machine.fleet} (${machine.cloud})`],
    ["Size", [machine.size, machine.spot && "spot"].filter(Boolean).join(", ")],
    ["Address", [machine.private_address, machine.public_address].filter(Boolean).join(", ")],
    ["Id", machine.id],
  ].filter(([, value]) => value);
}

function finding({ code, verdict, urgency, message, evidence }, at) {
  const node = row("div", {}, verdict, code, withUrgency(verdict, urgency), message);
  if (Object.keys(evidence).length) {
    node.lastChild.append(h("details", { "data-key": `${at} ${code}` },
      h("summary", {}, "Evidence"), h("pre", {}, JSON.stringify(evidence, null, 2))));
  }
  return h("li", {}, node);
}

function event(entry) {
  const at = Date.parse(entry.ts);
  const words = Date.now() - at < 6 * 864e5 ? exactly(at) : dated(at);
  return h("li", {}, h("time", { datetime: entry.ts, title: entry.ts }, words), h("span", {}, plain(entry.sentence)));
}
