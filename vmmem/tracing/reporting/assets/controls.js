// What the user has chosen, and the pointer and key actions that change it.

const SMALLEST_DRAG = 5;
const peakOffer = offerFrom(data.peak);
const endOffer = offered.length - 1;

const chosen = {
  view: whole,
  offer: peakOffer,
  holdings: [],
  mostRows: 8,
  // The owner whose row is open, and its bytes over time.
  opened: null,
  history: null,
};

function refreshTimeline() {
  drawTimeline(chosen.view, offered[chosen.offer], chosen.history);
}

function refreshTable() {
  byId("more-lines").hidden = !drawTable(chosen.holdings, chosen.mostRows, chosen.opened);
}

function showView(view) {
  chosen.view = view;
  refreshTimeline();
  drawMap(view, chosen.opened);
  byId("reset").disabled = ["from", "to", "low", "high"].every(
    (side) => view[side] === whole[side],
  );
}

// The view that is `width` positions wide around an offer, as far as the trace allows.
function viewAround(offer, width) {
  width = Math.min(Math.max(Math.round(width), 4), whole.to);
  const from = Math.min(
    Math.max(offeredPositions[offer] - Math.floor(width / 2), 0),
    whole.to - width,
  );
  return { ...chosen.view, from, to: from + width };
}

function pick(offer) {
  const point = offered[offer];
  Object.assign(chosen, { offer, holdings: holdingsAt(offer) });
  const { bytes, blocks } = sumOf(chosen.holdings);
  const step = `step ${formatCount(points.step[point])}`;
  const name = offer === peakOffer ? "the peak" : offer === endOffer ? "the end" : step;
  byId("moment").textContent =
    `Live at ${name}: ${formatBytes(bytes)} in ${counted(blocks, "block")}`;
  byId("moment-time").textContent = [name !== step && step, wallTimeAt(point)]
    .filter(Boolean)
    .join(", ");
  byId("pick-peak").setAttribute("aria-pressed", offer === peakOffer);
  byId("pick-end").setAttribute("aria-pressed", offer === endOffer);
  timeline.canvas.setAttribute("aria-valuenow", offer);
  timeline.canvas.setAttribute("aria-valuetext", byId("moment").textContent);
  refreshTable();
  buildFlame(chosen.holdings);
  const { from, to } = chosen.view;
  if (points.position[point] < from || points.position[point] >= to)
    showView(viewAround(offer, to - from));
  else refreshTimeline();
}

function toggleOwner(owner) {
  const opened = owner === chosen.opened ? null : owner;
  Object.assign(chosen, { opened, history: opened === null ? null : historyOf(owner) });
  Object.assign(byId("opened-key"), { hidden: opened === null, textContent: ownerName(owner) });
  refreshTable();
  showView(chosen.view);
  byId("lines").querySelector(`button[value="${owner}"]`).focus({ preventScroll: true });
}

function setFlameMode(mode) {
  Object.assign(flame, { mode, zoom: [] });
  for (const id in FLAME_PATHS) byId(id).setAttribute("aria-pressed", id === mode);
  buildFlame(chosen.holdings);
}

// A drag along one axis leaves the other as it is.
function dragged(chart, start, event) {
  return {
    time: Math.abs(event.clientX - start.clientX) >= SMALLEST_DRAG,
    bytes: chart === map && Math.abs(event.clientY - start.clientY) >= SMALLEST_DRAG,
  };
}

function showSelection(chart, start, event) {
  const box = chart.canvas.getBoundingClientRect();
  const axes = dragged(chart, start, event);
  const [x0, x1] = axes.time ? [start.clientX, event.clientX] : [box.left, box.right];
  const [y0, y1] = axes.bytes ? [start.clientY, event.clientY] : [box.top, box.bottom];
  byId("selection").hidden = !axes.time && !axes.bytes;
  Object.assign(byId("selection").style, {
    left: `${Math.min(x0, x1)}px`,
    top: `${Math.min(y0, y1)}px`,
    width: `${Math.abs(x1 - x0)}px`,
    height: `${Math.abs(y1 - y0)}px`,
  });
}

function zoomOrPick(chart, start, event) {
  const axes = dragged(chart, start, event);
  const [a, b] = [chart.under(start), chart.under(event)];
  const between = (p, q) => [Math.floor(Math.min(p, q)), Math.floor(Math.max(p, q)) + 1];
  const next = { ...chosen.view };
  if (axes.time) [next.from, next.to] = between(a.position, b.position);
  if (axes.bytes) [next.low, next.high] = between(a.bytes, b.bytes);
  if (axes.time || axes.bytes) showView(next);
  else if (chart === timeline) pick(offerUnder(b));
}

function listenToPointer(chart, describe) {
  let start = null;
  const on = (name, handler) => chart.canvas.addEventListener(name, handler);
  const endDrag = () => {
    start = null;
    byId("selection").hidden = true;
  };
  on("pointerdown", (event) => {
    if (event.button) return;
    start = event;
    chart.canvas.setPointerCapture(event.pointerId);
  });
  on("pointermove", (event) => {
    showTip(start ? [] : describe(chart.under(event)), event);
    if (start) showSelection(chart, start, event);
  });
  on("pointerup", (event) => {
    if (start) zoomOrPick(chart, start, event);
    endDrag();
  });
  on("pointercancel", endDrag);
  on("pointerleave", hideTip);
  on("dblclick", () => showView(whole));
}

function onTimelineKey(event) {
  const { from, to } = chosen.view;
  const offersInView = offerFrom(pointAtPosition(to)) - offerFrom(pointAtPosition(from));
  const stride = event.shiftKey ? Math.max(Math.round(offersInView / 50), 2) : 1;
  const zoomBy = (factor) => () => showView(viewAround(chosen.offer, (to - from) * factor));
  const action = {
    arrowleft: () => pick(Math.max(chosen.offer - stride, 0)),
    arrowright: () => pick(Math.min(chosen.offer + stride, endOffer)),
    home: () => pick(0),
    end: () => pick(endOffer),
    p: () => pick(peakOffer),
    "+": zoomBy(1 / 2),
    "=": zoomBy(1 / 2),
    "-": zoomBy(2),
    escape: () => showView(whole),
  }[event.key.toLowerCase()];
  if (!action || event.ctrlKey || event.altKey || event.metaKey) return;
  event.preventDefault();
  hideTip();
  action();
}

const onClick = (id, handler) => byId(id).addEventListener("click", handler);

listenToPointer(timeline, describeMoment);
listenToPointer(map, describeBlock);
timeline.canvas.addEventListener("keydown", onTimelineKey);
onClick("reset", () => showView(whole));
onClick("to-peak", () =>
  showView({ ...viewAround(peakOffer, 300), low: whole.low, high: whole.high }),
);
onClick("pick-peak", () => pick(peakOffer));
onClick("pick-end", () => pick(endOffer));
onClick("more-lines", () => {
  chosen.mostRows *= 4;
  refreshTable();
});
onClick("lines", ({ target }) => {
  const button = target.closest("button");
  if (button) toggleOwner(Number(button.value));
});
for (const mode in FLAME_PATHS) onClick(mode, () => setFlameMode(mode));
addEventListener("resize", () => showView(chosen.view));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => showView(chosen.view));

document.body.classList.add("running");
byId("flame-modes").hidden = !data.hasStacks;
byId("label-frames").hidden = !showsLabels;
timeline.canvas.setAttribute("aria-valuemin", 0);
timeline.canvas.setAttribute("aria-valuemax", endOffer);
setFlameMode(flame.mode);
pick(peakOffer);
showView(whole);
