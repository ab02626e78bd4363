// Draws the story that story.py wrote. Text from the tape only ever goes in as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const { title, pictures, cards, frames } = JSON.parse(byId("story").textContent);
const [view, world] = [byId("view"), byId("world")];

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// Heat maps

const styles = getComputedStyle(document.documentElement);
const HEAT = Object.fromEntries(
  ["value", "grad", "negative", "fault"].map((kind) => [kind, styles.getPropertyValue(`--heat-${kind}`)]),
);
const shapeText = ({ shape }) => `(${shape.join(", ")}${shape.length === 1 ? "," : ""})`;
const isBad = (text) => /nan|inf/.test(text);

function amount(text) {
  if (text === "True" || text === "False") return Number(text === "True");
  if (!text.endsWith("j")) return Number(text);
  return Math.hypot(...text.match(/[\d.]+(e[+-]\d+)?/g).map(Number));
}

/** A picture's cells, row by row, each with its text and colour. */
function cellsOf(picture, kind, strength) {
  const rows = picture.rows.map((row) => row.split(" "));
  const sizes = rows.flat().filter((text) => !isBad(text)).map((text) => Math.abs(amount(text)));
  const largest = Math.max(...sizes) || 1;
  const colour = (text) => {
    if (isBad(text)) return `rgb(${HEAT.fault} / ${strength})`;
    const x = amount(text);
    return `rgb(${x < 0 ? HEAT.negative : HEAT[kind]} / ${(strength * Math.abs(x)) / largest})`;
  };
  return rows.map((row) => row.map((text) => ({ text, colour: colour(text) })));
}

/** What a card shows of an array: one number, or a heat map. */
function thumbnail(picture, kind) {
  if (!picture.rows.length) return element("span", "missing", picture.facts[0]);
  const cells = cellsOf(picture, kind, 0.95);
  if (!picture.shape.length) {
    let { text } = cells[0][0];
    for (const digits of [2, 1]) if (text.length > 8 && isFinite(text)) text = Number(text).toExponential(digits);
    return element("span", isBad(text) ? "bad" : text.length > 6 ? "long" : "", text);
  }
  const canvas = element("canvas", "");
  [canvas.width, canvas.height] = [cells[0].length, cells.length];
  const side = Math.min(54 / canvas.width, 40 / canvas.height, 17);
  canvas.style.width = `${side * canvas.width}px`;
  canvas.style.height = `${Math.max(side * canvas.height, 12)}px`;
  const pen = canvas.getContext("2d");
  cells.forEach((row, y) => row.forEach(({ colour }, x) => {
    pen.fillStyle = colour;
    pen.fillRect(x, y, 1, 1);
  }));
  return canvas;
}

/** An array in the panel: a heat map, with its numbers if there is room. */
function tile({ label, kind, picture: position }) {
  const picture = pictures[position];
  const [rows, columns] = [picture.rows.length, picture.rows[0]?.split(" ").length];
  const hasNumbers = rows > 0 && rows <= 5 && columns <= (rows > 1 ? 4 : 6) && picture.shape.length <= 2;
  const figure = element("figure", kind);
  if (rows) {
    const grid = element("div", `grid ${hasNumbers ? "numbers" : rows <= 6 && columns <= 8 ? "roomy" : "dense"}`);
    grid.style.gridTemplateColumns = `repeat(${columns}, auto)`;
    for (const { text, colour } of cellsOf(picture, kind, hasNumbers ? 0.55 : 0.95).flat()) {
      const cell = element("div", isBad(text) ? "bad" : "", hasNumbers ? text : "");
      cell.style.background = picture.shape.length || isBad(text) ? colour : `rgb(${HEAT[kind]} / 0.16)`;
      cell.title = text;
      grid.append(cell);
    }
    figure.append(grid);
  }
  const facts = hasNumbers ? [] : [`shape ${shapeText(picture)}`, ...picture.facts];
  figure.append(element("figcaption", "", label, ...facts.map((fact) => element("small", "", fact))));
  return figure;
}

// The graph

const [WIDTH, HEIGHT, COLUMN, ROW] = [144, 84, 190, 20];

function svg(parent, tag, attributes) {
  const made = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

const path = (parent, className, d) => svg(parent, "path", { class: className, d });

/** Draw a wire along the start's lane, then a curve into the end. Gradients flow back along it. */
function wire(parent, start, end, flowing) {
  const [from, to] = [start.x + WIDTH, end.x];
  const turn = to - (COLUMN - WIDTH);
  const middle = (turn + to - 6) / 2;
  // Each input has its own port, in the order in which the wires arrive.
  const ports = [...new Set(end.parents)].map((i) => cards[i]).sort((a, b) => a.y - b.y);
  const y = end.y + (ports.indexOf(start) - (ports.length - 1) / 2) * Math.min(18, 56 / ports.length);
  const outline = `M${from} ${start.y}H${turn}C${middle} ${start.y} ${middle} ${y} ${to - 6} ${y}H${to - 2}`;
  path(parent, flowing ? "flow" : "wire", outline);
  // A long lane may start off the screen, so it says whose it is where it turns off.
  if (!flowing && turn - from > 4 * COLUMN) svg(parent, "text", { x: turn, y: start.y - 5 }).append(start.name);
  if (!flowing) path(parent, "arrow", `M${to} ${y}l-8 -4v8z`);
  else if (current < backwardStart) path(parent, "arrow flowing", `M${to + 1} ${y}l-12 -7v14z`);
  else path(parent, "arrow flowing", `M${from - 1} ${start.y}l12 -7v14z`);
}

function buildGraph() {
  for (const card of cards) {
    [card.x, card.y] = [card.column * COLUMN, card.row * ROW + HEIGHT / 2];
    card.slots = { value: element("div", "slot value"), grad: element("div", "slot grad") };
    card.showing = {};
    const heading = element("div", "title", element("b", "", card.name), card.detail);
    card.element = element("div", "card", heading, card.slots.value, card.slots.grad);
    card.element.title = `${card.name} ${card.detail}`;
    if (pictures[card.value].shape.length) card.element.dataset.shape = shapeText(pictures[card.value]);
    Object.assign(card.element.style, { left: `${card.x}px`, top: `${card.y - HEIGHT / 2}px` });
    card.element.onclick = () => dragged || jump(frameOf(card));
    world.append(card.element);
  }
  for (const card of cards) {
    for (const parent of new Set(card.parents)) wire(byId("edges"), cards[parent], card, false);
  }
  byId("edges").append(flows);
}

/** The step that a click on a card goes to: its own, in the pass that is showing. */
function frameOf(card) {
  const [position, phase] = [cards.indexOf(card), current < backwardStart ? "forward" : "backward"];
  const touches = (frame) => card.born
    ? frame.cards.includes(position)
    : frame.edges.some(([start]) => start === position);
  const found = frames.findIndex((frame) => frame.phase === phase && touches(frame));
  return found < 0 ? current : found;
}

function fill(card, kind, position) {
  if (card.showing[kind] === position) return;
  card.showing[kind] = position;
  card.slots[kind].replaceChildren(position === undefined ? "" : thumbnail(pictures[position], kind));
}

function drawGraph(frame) {
  const touched = new Set(frame.edges.map(([start]) => start));
  cards.forEach((card, position) => {
    const states = {
      waiting: card.born > current,
      skipped: card.skipped <= current,
      fault: card.fault <= current,
      touched: touched.has(position),
      current: frame.cards.includes(position),
    };
    card.element.className = ["card", card.role, ...Object.keys(states).filter((s) => states[s])].join(" ");
    fill(card, "value", states.waiting ? undefined : card.value);
    fill(card, "grad", card.gradients.findLast(([since]) => since <= current)?.[1]);
  });
  flows.replaceChildren();
  for (const [start, end] of frame.edges) wire(flows, cards[start], cards[end], true);
}

// The camera shows the whole graph if that is legible, and otherwise follows the current step.

const MARGIN = 26;
const camera = { x: 0, y: 0, scale: 1 };
let dragged = false;

function boxOf(some) {
  const [xs, ys] = [some.map((card) => card.x), some.map((card) => card.y)];
  const [left, top] = [Math.min(...xs), Math.min(...ys) - HEIGHT / 2];
  const [width, height] = [Math.max(...xs) + WIDTH - left, Math.max(...ys) + HEIGHT / 2 - top];
  return { x: left + width / 2, y: top + height / 2, width, height };
}

function fittingScale() {
  const { width, height } = boxOf(cards);
  return Math.min((view.clientWidth - 2 * MARGIN) / width, (view.clientHeight - 2.5 * MARGIN) / height, 1.5);
}

function moveCamera(change, glide) {
  const { x, y, scale } = Object.assign(camera, change);
  world.classList.toggle("gliding", glide);
  const [dx, dy] = [view.clientWidth / 2 - x * scale, (view.clientHeight - MARGIN / 2) / 2 - y * scale];
  world.style.transform = `translate(${dx}px, ${dy}px) scale(${scale})`;
}

function follow(glide) {
  if (!cards.length) return;
  const frame = frames[current];
  const whole = boxOf(cards);
  const focus = cards[frame.cards[0] ?? (frame.phase === "seed" ? cards.length - 1 : 0)];
  // Centre on the step, but never look past the edge of the graph.
  const clamped = (wish, middle, length, room) => {
    const slack = Math.max(0, length - (room - 2.5 * MARGIN) / camera.scale) / 2;
    return Math.min(Math.max(wish, middle - slack), middle + slack);
  };
  const x = clamped(focus.x, whole.x, whole.width, view.clientWidth);
  const y = clamped(focus.y, whole.y, whole.height, view.clientHeight);
  const isNear = Math.abs(x - camera.x) * camera.scale < view.clientWidth;
  moveCamera({ x, y }, glide && isNear);
}

const readingScale = () => (fittingScale() >= 0.6 ? fittingScale() : 0.85);

function zoomTo(scale) {
  if (!cards.length) return;
  camera.scale = Math.min(Math.max(scale, Math.min(fittingScale(), 0.3)), 3);
  follow(false);
}

const toggleFit = () => zoomTo(camera.scale === fittingScale() ? readingScale() : fittingScale());

view.onpointerdown = () => (dragged = false);
view.onpointermove = ({ buttons, movementX, movementY }) => {
  if (buttons !== 1 || !(dragged ||= Math.hypot(movementX, movementY) > 2)) return;
  moveCamera({ x: camera.x - movementX / camera.scale, y: camera.y - movementY / camera.scale }, false);
};

// The steps

const backwardStart = frames.findIndex((frame) => frame.phase === "seed");
const flows = document.createElementNS(byId("edges").namespaceURI, "g");
let current = 0;
let player = null;

function drawPanel(frame) {
  byId("phase").textContent = frame.number === undefined ? frame.phase : `${frame.phase} #${frame.number}`;
  byId("heading").textContent = byId("heading").title = frame.heading;
  byId("line").replaceChildren(...(frame.line ? [element("span", "", frame.line[0]), frame.line[1]] : []));
  byId("groups").replaceChildren(...frame.groups.map(({ caption, code, tiles }) => {
    const parts = tiles.map((each) => (typeof each === "string" ? element("span", "sign", each) : tile(each)));
    const above = caption ? element("p", code ? "caption code" : "caption", caption) : "";
    return element("div", "group", above, element("div", "tiles", ...parts));
  }));
  byId("notes").replaceChildren(...frame.notes.map(([kind, text]) => element("li", kind, text)));
  byId("rule").textContent = frame.rule ?? "";
  byId("rule-box").hidden = !frame.rule;
}

/** Draw a crowded step smaller, before resorting to a scroll bar. */
function shrinkToFit() {
  const detail = byId("detail");
  for (const zoom of [1, 0.9, 0.8, 0.7]) {
    byId("groups").style.zoom = zoom;
    if (detail.scrollHeight <= detail.clientHeight) return;
  }
}

/** Give the panel the height that the steps need, so that the graph stays still between them. */
function sizePanel() {
  const footer = document.querySelector("footer");
  footer.style.height = "auto";
  byId("groups").style.zoom = 1;
  const stride = Math.ceil(frames.length / 60);
  const heights = frames.filter((_, i) => i % stride === 0).map((frame) => {
    drawPanel(frame);
    return byId("detail").offsetHeight;
  });
  footer.style.height = `${Math.max(...heights) + 1}px`;
  drawPanel(frames[current]);
  shrinkToFit();
}

function show(position) {
  current = Math.min(Math.max(position, 0), frames.length - 1);
  const [frame, isBack, isLast] = [frames[current], current >= backwardStart, current === frames.length - 1];
  document.body.classList.toggle("going-back", isBack);
  byId("to-forward").ariaPressed = String(!isBack);
  byId("to-backward").ariaPressed = String(isBack);
  byId("back").disabled = current === 0;
  byId("step").disabled = isLast;
  byId("slider").value = current;
  byId("count").textContent = `${current} / ${frames.length - 1}`;
  drawGraph(frame);
  drawPanel(frame);
  shrinkToFit();
  follow(true);
  if (isLast) pause();
}

function pause() {
  clearInterval(player);
  player = null;
  byId("play").textContent = "Play";
}

function jump(position) {
  pause();
  show(position);
}

function togglePlay() {
  if (player) return pause();
  player = setInterval(() => show(current + 1), frames.length > 100 ? 400 : 1400);
  byId("play").textContent = "Pause";
  show((current + 1) % frames.length);
}

function toggleTheme() {
  const { style } = document.documentElement;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
}

// Each action, with the id of its button and its keys. A lecturer's clicker sends the page keys.
const ACTIONS = [
  ["step", ["ArrowRight", "PageDown"], () => jump(current + 1)],
  ["back", ["ArrowLeft", "PageUp"], () => jump(current - 1)],
  ["play", [" "], togglePlay],
  ["to-forward", ["Home"], () => jump(0)],
  ["to-backward", ["b", "B"], () => jump(backwardStart)],
  [null, ["End"], () => jump(frames.length - 1)],
  ["zoom-in", ["+", "="], () => zoomTo(camera.scale * 1.3)],
  ["zoom-out", ["-"], () => zoomTo(camera.scale / 1.3)],
  ["fit", ["f", "F"], toggleFit],
  ["theme", ["t", "T"], toggleTheme],
];
for (const [id, , action] of ACTIONS) if (id) byId(id).onclick = action;
document.onkeydown = (event) => {
  const found = ACTIONS.find(([, keys]) => keys.includes(event.key));
  if (!found || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  found[2]();
};
// A button that kept the focus would swallow the keys once it is disabled.
document.onclick = (event) => event.detail && event.target.closest("button")?.blur();

document.title = byId("title").textContent = title;
byId("slider").max = frames.length - 1;
byId("slider").oninput = (event) => jump(Number(event.target.value));
byId("not-finite").hidden = !pictures.some(({ rows }) => rows.some(isBad));
buildGraph();
show(0);
// This also runs once at the start, and when a notebook shows an output that was folded away.
new ResizeObserver(() => {
  sizePanel();
  zoomTo(readingScale());
}).observe(document.body);
