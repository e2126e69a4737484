// The timeline and the map. Both show one `view`: a range of positions, and one of addresses.

const { blocks } = data;
const hasMap = points.reserved.length > 0;
const MARGIN = { left: 78, right: 12, top: 18 };
const TICK_SPACING = 90;

const highest = (values) => values.reduce((a, b) => Math.max(a, b), 1);
const themed = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const whole = {
  from: 0,
  to: points.position[lastPoint] + 1,
  low: 0,
  high: highest(blocks.place.map((place, i) => place + blocks.size[i])),
};
const highestBytes = Math.max(highest(points.reserved), highest(points.live));
const leftOutUntil = data.completeFrom && points.position[data.completeFrom];

// Round steps within a view, each with its position. Steps need not be evenly spaced.
function stepTicks(view, width) {
  const stepAt = (point) => Number(points.step[point]);
  const first = Math.max(pointAtPosition(view.from), data.completeFrom);
  const last = Math.min(pointAtPosition(view.to) + 1, lastPoint);
  const share = (points.position[last] - points.position[first] || 1) / (view.to - view.from);
  const wanted = Math.max(((stepAt(last) - stepAt(first)) * TICK_SPACING) / (width * share), 1);
  const decade = 10 ** Math.floor(Math.log10(wanted));
  const spacing = decade * [1, 2, 5, 10].find((factor) => factor * decade >= wanted);
  const lowest = Math.ceil(stepAt(first) / spacing);
  const length = Math.min(Math.floor(stepAt(last) / spacing) - lowest + 1, 10_000);
  return Array.from({ length }, (_, n) => {
    const step = (lowest + n) * spacing;
    const point = Math.max(firstIndex(lastPoint + 1, (p) => stepAt(p) > step) - 1, 0);
    const next = Math.min(point + 1, lastPoint);
    const part = (step - stepAt(point)) / (stepAt(next) - stepAt(point) || 1);
    const [from, to] = [points.position[point], points.position[next]];
    return { step, point, position: from + part * (to - from) };
  });
}

class Chart {
  constructor(id, showsSeconds) {
    this.canvas = byId(id);
    this.pen = this.canvas.getContext("2d");
    this.showsSeconds = showsSeconds;
  }

  x(position) {
    return (
      MARGIN.left + ((position - this.view.from) / (this.view.to - this.view.from)) * this.width
    );
  }

  y(bytes) {
    return MARGIN.top + (1 - (bytes - this.low) / (this.high - this.low)) * this.height;
  }

  get positionsPerPixel() {
    return (this.view.to - this.view.from) / this.width;
  }

  under(event) {
    const box = this.canvas.getBoundingClientRect();
    const clamp = (share) => Math.min(Math.max(share, 0), 1);
    const across = clamp((event.clientX - box.left - MARGIN.left) / this.width);
    const down = clamp((event.clientY - box.top - MARGIN.top) / this.height);
    return {
      position: this.view.from + across * (this.view.to - this.view.from),
      bytes: this.high - down * (this.high - this.low),
    };
  }

  draw(view, low, high, drawContent) {
    const { canvas, pen } = this;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(this, { view, low, high });
    this.width = Math.max(canvas.clientWidth - MARGIN.left - MARGIN.right, 1);
    this.height = Math.max(canvas.clientHeight - MARGIN.top - (this.showsSeconds ? 36 : 22), 1);
    this.drawAxes();
    pen.save();
    pen.beginPath();
    pen.rect(MARGIN.left, MARGIN.top, this.width, this.height);
    pen.clip();
    drawContent(pen);
    this.hatchLeftOut();
    pen.restore();
    if (points.live[data.peak]) this.mark(data.peak, themed("peak"), "peak");
  }

  drawAxes() {
    const { pen } = this;
    pen.font = "12px system-ui, sans-serif";
    pen.textAlign = "right";
    const spacing =
      2 ** Math.max(Math.ceil(Math.log2(((this.high - this.low) * 28) / this.height)), 0);
    const lowest = Math.ceil(this.low / spacing);
    for (let n = 0; n <= Math.floor(this.high / spacing) - lowest; n++) {
      const bytes = (lowest + n) * spacing;
      pen.fillStyle = themed("rule");
      pen.fillRect(MARGIN.left, Math.round(this.y(bytes)), this.width, 1);
      pen.fillStyle = themed("faint");
      pen.fillText(formatBytes(bytes, upToTwoDecimals), MARGIN.left - 6, this.y(bytes) + 4);
    }
    const baseline = MARGIN.top + this.height + 16;
    pen.fillText("step", MARGIN.left - 30, baseline + 2);
    pen.textAlign = "center";
    let freeFrom = MARGIN.left - 28;
    for (const { step, point, position } of stepTicks(this.view, this.width)) {
      const [x, text] = [this.x(position), formatCount(step)];
      const seconds = this.showsSeconds ? elapsedAt(point) : "";
      const reach = Math.max(pen.measureText(text).width, pen.measureText(seconds).width) / 2 + 3;
      if (x < MARGIN.left || x - reach < freeFrom || x + reach > this.canvas.clientWidth) continue;
      pen.fillText(text, x, baseline + 2);
      pen.fillText(seconds, x, baseline + 17);
      freeFrom = x + reach;
    }
  }

  hatchLeftOut() {
    const { pen } = this;
    const width = Math.min(this.x(leftOutUntil) - MARGIN.left, this.width);
    if (width <= 0) return;
    pen.beginPath();
    pen.rect(MARGIN.left, MARGIN.top, width, this.height);
    pen.clip();
    pen.fillStyle = themed("paper");
    pen.strokeStyle = themed("library");
    pen.lineWidth = 3;
    for (let x = MARGIN.left - this.height; x < MARGIN.left + width; x += 10) {
      pen.moveTo(x, MARGIN.top + this.height);
      pen.lineTo(x + this.height, MARGIN.top);
    }
    pen.stroke();
    const text = "events left out";
    pen.fillRect(MARGIN.left, MARGIN.top + 4, pen.measureText(text).width + 12, 18);
    pen.fillStyle = themed("ink");
    pen.textAlign = "left";
    pen.fillText(text, MARGIN.left + 6, MARGIN.top + 17);
  }

  mark(point, colour, text) {
    const position = points.position[point] + 0.5;
    if (position < this.view.from || position > this.view.to) return;
    this.pen.fillStyle = colour;
    this.pen.fillText(
      text,
      Math.min(this.x(position), this.canvas.clientWidth - 16),
      MARGIN.top - 6,
    );
    this.pen.fillRect(this.x(position), MARGIN.top - 3, 1, this.height + 3);
  }
}

const timeline = new Chart("timeline", data.began >= 0);
const map = new Chart("map", false);

// Each column of pixels shows its highest value, so that no spike is lost.
function fillSeries(pen, positions, values, colour) {
  pen.fillStyle = colour;
  for (let column = 0; column < timeline.width; column++) {
    const from = timeline.view.from + column * timeline.positionsPerPixel;
    let index = Math.max(firstIndex(positions.length, (i) => positions[i] > from) - 1, 0);
    let most = 0;
    for (; positions[index] < from + timeline.positionsPerPixel; index++)
      most = Math.max(most, values[index]);
    pen.fillRect(MARGIN.left + column, timeline.y(most), 1, timeline.y(0) - timeline.y(most));
  }
}

const offeredPositions = offered.map((point) => points.position[point]);

// `history` is the opened owner's, if there is one.
function drawTimeline(view, pickedPoint, history) {
  timeline.draw(view, 0, 1.05 * highestBytes, (pen) => {
    if (hasMap) fillSeries(pen, points.position, points.reserved, themed("reserved"));
    fillSeries(pen, points.position, points.live, themed("live"));
    if (history) fillSeries(pen, offeredPositions, history, themed("opened"));
  });
  if (pickedPoint !== data.peak) timeline.mark(pickedPoint, themed("ink"), "▼");
}

// Tiny blocks are drawn larger than they are. Large ones are drawn last, so that they stay visible.
const drawingOrder = [...blocks.id.keys()].sort((a, b) => blocks.size[a] - blocks.size[b]);
// Shades tell neighbouring blocks of one owner apart.
const shades = [50, 60, 70].map((lightness) => ownerOf.map((owner) => colourOf(owner, lightness)));

function drawMap(view, opened) {
  if (!hasMap) return;
  map.draw(view, view.low, view.high, (pen) => {
    const faded = themed("library");
    for (const i of drawingOrder) {
      const [bottom, holder] = [blocks.place[i], blocks.holder[i]];
      const top = bottom + blocks.size[i];
      if (blocks.freed[i] <= view.from || blocks.allocated[i] >= view.to) continue;
      if (top < view.low || bottom > view.high) continue;
      const x = map.x(Math.max(blocks.allocated[i], view.from));
      const y = map.y(Math.min(top, view.high));
      const width = map.x(Math.min(blocks.freed[i], view.to)) - x;
      const height = map.y(Math.max(bottom, view.low)) - y;
      const border = width > 4 && height > 4 ? 1 : 0;
      const isFaded = opened !== null && ownerOf[holder] !== opened;
      pen.fillStyle = isFaded ? faded : shades[i % shades.length][holder];
      pen.fillRect(x, y, Math.max(width - border, 0.7), Math.max(height - border, 0.7));
    }
  });
}

// The offer that a click would pick. Where a pixel covers several, it is the highest within a
// couple of pixels, so that a spike is easy to hit.
function offerUnder({ position }) {
  const reach = timeline.positionsPerPixel > 0.5 ? 2 * timeline.positionsPerPixel : 0;
  const distance = (offer) => Math.abs(offeredPositions[offer] + 0.5 - position);
  const after = (limit) => firstIndex(offered.length, (i) => offeredPositions[i] + 0.5 >= limit);
  const next = Math.min(after(position), offered.length - 1);
  let best = next && distance(next - 1) < distance(next) ? next - 1 : next;
  for (let offer = after(position - reach); distance(offer) <= reach; offer++)
    if (points.live[offered[offer]] > points.live[offered[best]]) best = offer;
  return best;
}

function describeMoment(place) {
  const point = offered[offerUnder(place)];
  return [
    `step ${formatCount(points.step[point])}`,
    wallTimeAt(point),
    `${formatBytes(points.live[point])} live`,
    hasMap && `${formatBytes(points.reserved[point])} reserved`,
    place.position < leftOutUntil && "This is the nearest moment whose blocks were all recorded.",
  ];
}

// The block under the pointer, or else the nearest within a few pixels.
function describeBlock({ position, bytes }) {
  const pixelsPerByte = map.height / (map.high - map.low);
  let found = -1;
  for (let i = 0, nearest = 3; i < blocks.id.length; i++) {
    const across = Math.max(blocks.allocated[i] - position, position - blocks.freed[i], 0);
    const up = Math.max(blocks.place[i] - bytes, bytes - blocks.place[i] - blocks.size[i], 0);
    const pixels = across / map.positionsPerPixel + up * pixelsPerByte;
    if (pixels < nearest) [found, nearest] = [i, pixels];
  }
  if (found < 0) return [];
  const [size, holder] = [blocks.size[found], blocks.holder[found]];
  const until = blocks.freed[found] >= whole.to ? ", never freed" : ` to ${blocks.upper[found]}`;
  const line = data.hasStacks ? frames[lineOf(holder)] : {};
  return [
    `id ${blocks.id[found]}`,
    labelOf(holder),
    `${formatBytes(size, upToTwoDecimals)} (${formatCount(size)} bytes)`,
    `live from ${blocks.lower[found]}${until}`,
    line.name,
    line.source,
  ];
}
