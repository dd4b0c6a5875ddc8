// Building the page. Text only ever becomes a text node or an attribute, so none can be markup.

const SVG = "http://www.w3.org/2000/svg";
const drawnFrom = new WeakMap();

export const byId = (id) => document.getElementById(id);

/** h("span.name", {title: "…"}, "text", node) */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") node.addEventListener("click", value);
    else if (value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter(Boolean));
  return node;
}

export function icon(state) {
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("class", "icon");
  svg.setAttribute("aria-hidden", "true");
  svg.appendChild(document.createElementNS(SVG, "use")).setAttribute("href", `#i-${state}`);
  return svg;
}

export const badge = (state) => h("span.badge", { "data-state": state }, icon(state));

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Redraw a part only if its inputs have changed, and keep the keyboard's place in it. */
export function draw(parent, inputs, build) {
  const signature = JSON.stringify(inputs);
  if (drawnFrom.get(parent) === signature) return;
  drawnFrom.set(parent, signature);
  const keyed = (selector) => [...parent.querySelectorAll(`${selector}[data-key]`)];
  const before = keyed("");
  const place = before.indexOf(document.activeElement);
  const opened = keyed("details[open]").map((node) => node.dataset.key);
  parent.replaceChildren(...[build()].flat().filter(Boolean));
  for (const node of keyed("details")) node.open = opened.includes(node.dataset.key);
  if (place < 0) return;
  const after = keyed("");
  const same = after.find((node) => node.dataset.key === before[place].dataset.key);
  (same ?? after[Math.min(place, after.length - 1)])?.focus({ preventScroll: true });
}

/** Make a group of buttons one stop for Tab, with the arrow keys to move within it. */
export function rove(group) {
  const buttons = () => [...group.children];
  group.addEventListener("focusin", ({ target }) => {
    for (const item of group.querySelectorAll("[tabindex='0']")) item.tabIndex = -1;
    target.tabIndex = 0;
  });
  group.addEventListener("keydown", (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const all = buttons();
    const across = all.filter((item) => item.offsetTop === all[0].offsetTop).length;
    const at = all.indexOf(event.target);
    const to = {
      ArrowLeft: at - 1, ArrowRight: at + 1, ArrowUp: at - across, ArrowDown: at + across,
      Home: 0, End: all.length - 1,
    }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    all[to]?.focus();
  });
  return group;
}

/** "12 of 300" and a button for more, or nothing if all are shown. */
export function more(shown, total, step, onclick) {
  if (shown >= total) return null;
  const label = `Show ${Math.min(step, total - shown).toLocaleString()} more`;
  return h("div.foot", {},
    h("button.plain", { type: "button", "data-key": "more", onclick }, label),
    `${shown.toLocaleString()} of ${total.toLocaleString()}`);
}
