"use strict";
// Ids and labels are only ever assigned to textContent, so they cannot become markup.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const count = data.id.length;
const MARGIN = { left: 78, right: 12, top: 18, bottom: 22 };
const SMALLEST_DRAG = 5;

const highest = (values) => values.reduce((a, b) => Math.max(a, b), 1);
const whole = {
  from: 0,
  to: Math.max(data.events, 1),
  low: 0,
  high: highest(data.place.map((place, i) => place + data.size[i])),
};
let view = whole;

const themed = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

function formatBytes(bytes, digits = 1) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  const number = (bytes / 1024 ** power).toLocaleString("en", { maximumFractionDigits: digits });
  return `${number} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

// The golden angle keeps neighbouring labels' hues apart. Shades tell neighbouring blocks apart.
const shades = [50, 60, 70].map((light) =>
  data.labels.map((_, label) => `hsl(${(214 + label * 137.5) % 360} 58% ${light}%)`));

class Chart {
  constructor(id) {
    this.canvas = byId(id);
    this.pen = this.canvas.getContext("2d");
  }

  x(time) {
    return MARGIN.left + ((time - view.from) / (view.to - view.from)) * this.width;
  }

  y(bytes) {
    return MARGIN.top + (1 - (bytes - this.low) / (this.high - this.low)) * this.height;
  }

  pointAt(event) {
    const box = this.canvas.getBoundingClientRect();
    const clamp = (share) => Math.min(Math.max(share, 0), 1);
    const across = clamp((event.clientX - box.left - MARGIN.left) / this.width);
    const down = clamp((event.clientY - box.top - MARGIN.top) / this.height);
    return {
      time: view.from + across * (view.to - view.from),
      bytes: this.high - down * (this.high - this.low),
    };
  }

  draw(low, high, drawContent) {
    const { canvas, pen } = this;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(this, { low, high });
    this.width = Math.max(canvas.clientWidth - MARGIN.left - MARGIN.right, 1);
    this.height = canvas.clientHeight - MARGIN.top - MARGIN.bottom;
    this.drawAxes();
    pen.save();
    pen.beginPath();
    pen.rect(MARGIN.left, MARGIN.top, this.width, this.height);
    pen.clip();
    drawContent(pen);
    pen.restore();
    this.markPeak();
  }

  drawAxes() {
    const { pen } = this;
    const ticks = (from, to, step) => {
      const first = Math.ceil(from / step);
      return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, n) => (first + n) * step);
    };
    pen.font = "12px system-ui, sans-serif";
    pen.textAlign = "right";
    const byteStep = 2 ** Math.max(Math.ceil(Math.log2(((this.high - this.low) * 28) / this.height)), 0);
    for (const bytes of ticks(this.low, this.high, byteStep)) {
      pen.fillStyle = themed("rule");
      pen.fillRect(MARGIN.left, Math.round(this.y(bytes)), this.width, 1);
      pen.fillStyle = themed("faint");
      pen.fillText(formatBytes(bytes, 2), MARGIN.left - 6, this.y(bytes) + 4);
    }
    const wanted = Math.max(((view.to - view.from) * 80) / this.width, 1);
    const decade = 10 ** Math.floor(Math.log10(wanted));
    const timeStep = decade * [1, 2, 5, 10].find((factor) => factor * decade >= wanted);
    pen.textAlign = "center";
    for (const time of ticks(view.from, view.to, timeStep))
      pen.fillText(time.toLocaleString("en"), this.x(time), MARGIN.top + this.height + 16);
  }

  markPeak() {
    const time = data.peak + 0.5;
    if (!count || time < view.from || time > view.to) return;
    this.pen.fillStyle = themed("peak");
    this.pen.fillText("peak", this.x(time), MARGIN.top - 6);
    this.pen.fillRect(this.x(time), MARGIN.top - 3, 1, this.height + 3);
  }
}

const timeline = new Chart("timeline");
const map = new Chart("map");

// Each column of pixels shows its highest value, so that no spike is lost.
function fillSeries(pen, series, colour) {
  pen.fillStyle = colour;
  const perPixel = (view.to - view.from) / timeline.width;
  for (let column = 0; column < timeline.width; column++) {
    const first = Math.floor((view.from + column * perPixel) / data.stride);
    const end = Math.ceil((view.from + (column + 1) * perPixel) / data.stride);
    const top = timeline.y(series.slice(first, end).reduce((a, b) => Math.max(a, b), 0));
    pen.fillRect(MARGIN.left + column, top, 1, timeline.y(0) - top);
  }
}

// Tiny blocks are drawn larger than they are. Large blocks are drawn last, so that they stay visible.
const drawingOrder = [...data.id.keys()].sort((a, b) => data.size[a] - data.size[b]);

function fillBlocks(pen) {
  for (const i of drawingOrder) {
    const bottom = data.place[i];
    const top = bottom + data.size[i];
    if (data.freed[i] <= view.from || data.allocated[i] >= view.to) continue;
    if (top < view.low || bottom > view.high) continue;
    const x = map.x(Math.max(data.allocated[i], view.from));
    const y = map.y(Math.min(top, view.high));
    const width = map.x(Math.min(data.freed[i], view.to)) - x;
    const height = map.y(Math.max(bottom, view.low)) - y;
    const border = width > 4 && height > 4 ? 1 : 0;
    pen.fillStyle = shades[i % shades.length][data.label[i]];
    pen.fillRect(x, y, Math.max(width - border, 0.7), Math.max(height - border, 0.7));
  }
}

function show(next) {
  view = next;
  timeline.draw(0, 1.05 * Math.max(highest(data.reserved), highest(data.live)), (pen) => {
    fillSeries(pen, data.reserved, themed("reserved"));
    fillSeries(pen, data.live, themed("live"));
  });
  map.draw(view.low, view.high, fillBlocks);
  byId("reset").disabled = view === whole;
}

function describeMoment({ time }) {
  const event = Math.min(Math.floor(time), data.events - 1);
  const index = Math.floor(event / data.stride);
  if (index < 0) return "";
  const [live, reserved] = [data.live, data.reserved].map((series) => formatBytes(series[index]));
  return `event ${event.toLocaleString("en")}\n${live} live\n${reserved} reserved`;
}

// The block under the pointer, or else the nearest within a few pixels.
function describeBlock({ time, bytes }) {
  const timeScale = map.width / (view.to - view.from);
  const byteScale = map.height / (view.high - view.low);
  let found = -1;
  for (let i = 0, nearest = 3; i < count; i++) {
    const across = Math.max(data.allocated[i] - time, time - data.freed[i], 0) * timeScale;
    const up = Math.max(data.place[i] - bytes, bytes - data.place[i] - data.size[i], 0) * byteScale;
    if (across + up < nearest) [found, nearest] = [i, across + up];
  }
  if (found < 0) return "";
  const size = data.size[found];
  return [
    `id ${data.id[found]}`,
    data.labels[data.label[found]],
    `${formatBytes(size)} (${size.toLocaleString("en")} bytes)`,
    `live from ${data.lower[found]} to ${data.upper[found]}`,
  ].filter(Boolean).join("\n");
}

function showTip(text, event) {
  const tip = byId("tip");
  tip.hidden = !text;
  tip.textContent = text;
  const beside = (at, size, room) => Math.max(at + 14 + size < room ? at + 14 : at - 14 - size, 0);
  tip.style.left = `${beside(event.clientX, tip.offsetWidth, innerWidth)}px`;
  tip.style.top = `${beside(event.clientY, tip.offsetHeight, innerHeight)}px`;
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

function zoom(chart, start, event) {
  const axes = dragged(chart, start, event);
  const [a, b] = [chart.pointAt(start), chart.pointAt(event)];
  const between = (p, q) => [Math.floor(Math.min(p, q)), Math.floor(Math.max(p, q)) + 1];
  const next = { ...view };
  if (axes.time) [next.from, next.to] = between(a.time, b.time);
  if (axes.bytes) [next.low, next.high] = between(a.bytes, b.bytes);
  if (axes.time || axes.bytes) show(next);
}

function listen(chart, describe) {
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
    showTip(start ? "" : describe(chart.pointAt(event)), event);
    if (start) showSelection(chart, start, event);
  });
  on("pointerup", (event) => {
    if (start) zoom(chart, start, event);
    endDrag();
  });
  on("pointercancel", endDrag);
  on("pointerleave", (event) => showTip("", event));
  on("dblclick", () => show(whole));
}

listen(timeline, describeMoment);
listen(map, describeBlock);
byId("reset").addEventListener("click", () => show(whole));
byId("to-peak").addEventListener("click", () =>
  show({ ...whole, from: Math.max(data.peak - 150, 0), to: Math.min(data.peak + 150, whole.to) }));
addEventListener("resize", () => show(view));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => show(view));
show(whole);
