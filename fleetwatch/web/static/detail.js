// The panel for one machine. The URL names the machine, so that a link to it can be passed on.

import { Refused, ask } from "./api.js";
import { byId, draw, h, setText } from "./dom.js";
import { factsOf } from "./facts.js";
import { legend, ticks, track, zoomed } from "./spans.js";
import { fetchLines } from "./timeline.js";
import { dated, exactly, plain } from "./words.js";

const dialog = byId("detail");
const [notice, facts, strip, events] = [h("div"), h("div"), h("div"), h("div")];
const chosen = () => new URLSearchParams(location.hash.slice(1)).get("machine");
let opener = null;
let asking = null;
let isLeaving = false;

byId("detail-body").append(notice, facts, strip, events);
byId("close").addEventListener("click", leave);
dialog.addEventListener("click", ({ target }) => target === dialog && leave());
dialog.addEventListener("cancel", (event) => {
  event.preventDefault();
  leave();
});
dialog.addEventListener("close", () => {
  if (dialog.open) return;
  // The button that opened it may have been redrawn since.
  const buttons = opener?.within?.querySelectorAll("[data-machine]") ?? [];
  [...buttons].find((button) => button.dataset.machine === opener.id)?.focus();
});
document.addEventListener("click", ({ target }) => {
  const id = target.closest("[data-machine]")?.dataset.machine;
  if (id !== undefined) openMachine(id, target.closest(".card"));
});
addEventListener("popstate", followUrl);
followUrl();

// The URLs below are relative, because location.href leaves out a login that the real URL has, and
// the browser refuses a history entry that differs in it.
export function openMachine(id, within) {
  opener = { id, within };
  history.pushState({ openedHere: true }, "", `#${new URLSearchParams({ machine: id })}`);
  followUrl();
}

/** Closing undoes the step that opening added to the browser's history. */
function leave() {
  if (isLeaving) return;
  isLeaving = true;
  if (history.state?.openedHere) return history.back();
  history.replaceState(null, "", location.pathname + location.search);
  followUrl();
}

function followUrl() {
  isLeaving = false;
  if (!chosen()) return dialog.close();
  setText(byId("detail-title"), "Machine");
  for (const part of [notice, facts, strip, events]) draw(part, null, () => []);
  if (!dialog.open) dialog.showModal();
  refreshDetail();
}

export async function refreshDetail() {
  const wanted = chosen();
  if (!wanted || wanted === asking) return;
  asking = wanted;
  try {
    const { body } = await ask(`machines/${encodeURIComponent(wanted)}`);
    const [line] = zoomed(await fetchLines([body.id]));
    if (wanted === chosen()) drawMachine(body, line);
  } catch (error) {
    if (wanted !== chosen()) return;
    if (!(error instanceof Refused)) warn("fleetwatch does not answer, so this may be out of date.");
    else if (error.status === 409) showMatches(wanted);
    else warn(error.message);
  } finally {
    asking = null;
  }
}

/** A link names several machines, so let the reader choose among them. */
function showMatches(name) {
  leave();
  byId("search").value = name;
  byId("search").dispatchEvent(new Event("input"));
}

function warn(text) {
  dialog.classList.toggle("outdated", Boolean(text));
  draw(notice, text, () => text && h("p.banner", { role: "alert" }, plain(text)));
}

function drawMachine({ events: _, history: entries, ...machine }, line) {
  setText(byId("detail-title"), plain(machine.name));
  warn(machine.stale ? "fleetwatch has not watched this machine lately, so this may be out of date." : "");
  draw(facts, machine, () => factsOf(machine));
  draw(strip, line, () => line && [h("h3", {}, "Timeline"), ticks(line), track(line), h("ul.legend", {}, legend())]);
  draw(events, entries, () => [
    h("h3", {}, "History, latest first"),
    entries.length ? h("ol.history", {}, entries.map(event).reverse()) : h("p.quiet", {}, "No events are on record."),
  ]);
}

function event(entry) {
  const at = Date.parse(entry.ts);
  const words = Date.now() - at < 6 * 864e5 ? exactly(at) : dated(at);
  return h("li", {}, h("time", { datetime: entry.ts, title: entry.ts }, words), h("span", {}, plain(entry.sentence)));
}
