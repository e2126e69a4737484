// The trace, as page_data.py writes it, and the sums that are asked of it.
//
// - A *point* is a moment that the timeline draws. `offered` lists those that can be picked.
// - A *holder* is a stack and a label. `changes` lists, for each offered point in turn, what each
//   holder has gained or lost since the one before.
// - A stack lists frames, innermost first. Its *line* is the frame at its `lineDepths`.
// - An *owner* is what a row of the table and a colour stand for: a line, or a label if the trace
//   has no stacks.

const data = JSON.parse(byId("data").textContent);
const { points, offered, changes, holders, frames } = data;
const lastPoint = points.position.length - 1;
// A running sum of doubles would drift once a trace had held more than 2 ** 53 bytes.
const changedBytes = BigInt64Array.from(changes.bytes, BigInt);

const labelOf = (holder) => data.labels[holders.label[holder]];
const stackOf = (holder) => data.stacks[holders.stack[holder]];
const lineDepthOf = (holder) => data.lineDepths[holders.stack[holder]];
const lineOf = (holder) => stackOf(holder)[lineDepthOf(holder)];
const ownerOf = holders.label.map((label, holder) => (data.hasStacks ? lineOf(holder) : label));
const ownerName = (owner) =>
  data.hasStacks ? frames[owner].name : data.labels[owner] || "(no label)";

// The first index below `length` at which `isReached` holds, or else `length`.
function firstIndex(length, isReached) {
  let [low, high] = [0, length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (isReached(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

const pointAtPosition = (position) =>
  Math.max(firstIndex(lastPoint + 1, (point) => points.position[point] > position) - 1, 0);
const offerFrom = (point) => firstIndex(offered.length, (offer) => offered[offer] >= point);

// A list of { holder, bytes, blocks } for the holders that have a block at an offered point.
function holdingsAt(offer) {
  const bytes = new BigInt64Array(ownerOf.length);
  const blocks = new Float64Array(ownerOf.length);
  const end = changes.count.slice(0, offer + 1).reduce((sum, count) => sum + count);
  for (let change = 0; change < end; change++) {
    bytes[changes.holder[change]] += changedBytes[change];
    blocks[changes.holder[change]] += changes.blocks[change];
  }
  return [...blocks.keys()]
    .filter((holder) => blocks[holder])
    .map((holder) => ({ holder, bytes: Number(bytes[holder]), blocks: blocks[holder] }));
}

// One owner's bytes at each offered point.
function historyOf(owner) {
  let [change, bytes] = [0, 0n];
  return changes.count.map((count) => {
    for (const end = change + count; change < end; change++)
      if (ownerOf[changes.holder[change]] === owner) bytes += changedBytes[change];
    return Number(bytes);
  });
}

const sumOf = (holdings) => ({
  bytes: holdings.reduce((sum, held) => sum + held.bytes, 0),
  blocks: holdings.reduce((sum, held) => sum + held.blocks, 0),
});

// A list of { key, holdings, bytes, blocks }, with the most bytes first.
function groupBy(holdings, keyOf) {
  const groups = new Map();
  for (const held of holdings) {
    const key = keyOf(held.holder);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(held);
  }
  return [...groups]
    .map(([key, members]) => ({ key, holdings: members, ...sumOf(members) }))
    .sort((a, b) => b.bytes - a.bytes);
}

// The golden angle keeps the hues of neighbouring numbers apart. The owners that hold the most at
// the peak get the first numbers, because a reader most needs to tell those from each other.
const ownersAtPeak = groupBy(holdingsAt(offerFrom(data.peak)), (holder) => ownerOf[holder]);
const rankOf = new Map(ownersAtPeak.map(({ key }, rank) => [key, rank]));
const hueOf = (owner) => (214 + 137.5 * (rankOf.get(owner) ?? rankOf.size + owner)) % 360;
const colourOf = (owner, lightness) => `hsl(${hueOf(owner)} 58% ${lightness}%)`;

const elapsedAt = (point) =>
  points.elapsed[point] < 0 ? "" : `${threeDecimals(points.elapsed[point] / 1e6)} s`;

function wallTimeAt(point) {
  if (!elapsedAt(point)) return "";
  const date = new Date(Math.floor((data.began + points.elapsed[point]) / 1000));
  const day = isNaN(date) ? "" : `, ${date.toISOString().replace("T", " ").replace("Z", " UTC")}`;
  return `${elapsedAt(point)} in${day}`;
}
