// The flame graph. Each cell is a button, and only the one that last had the focus is a tab stop.

const CELL_HEIGHT = 22;
const NARROWEST_CELL = 0.001;

// What a holder's cells are in each mode, from the top down: frame numbers, or parts of its label.
const FLAME_PATHS = {
  "own-frames": (holder) =>
    stackOf(holder)
      .filter((frame, depth) => depth === lineDepthOf(holder) || frames[frame].kind !== "library")
      .reverse(),
  "all-frames": (holder) => [...stackOf(holder)].reverse(),
  "label-frames": (holder) => (labelOf(holder) || "(no label)").split("/"),
};

const flame = {
  mode: data.hasStacks ? "own-frames" : "label-frames",
  // The keys that lead from the root to the cell that fills the width.
  zoom: [],
  root: null,
  nodeOfCell: new Map(),
};

function buildFlame(holdings) {
  const newNode = (key, parent) => ({ key, parent, bytes: 0, blocks: 0, children: new Map() });
  flame.root = newNode(null, null);
  for (const { holder, bytes, blocks } of holdings) {
    let node = flame.root;
    for (const key of FLAME_PATHS[flame.mode](holder)) {
      if (!node.children.has(key)) node.children.set(key, newNode(key, node));
      node = node.children.get(key);
    }
    for (; node; node = node.parent) {
      node.bytes += bytes;
      node.blocks += blocks;
    }
  }
  drawFlame();
}

function frameOfNode({ key }) {
  if (typeof key === "number") return frames[key];
  return key === null ? { kind: "root", name: "all" } : { kind: "label", name: key };
}

function describeNode(node) {
  const { name, source } = frameOfNode(node);
  const share = formatShare(node.bytes, flame.root.bytes);
  return [
    name,
    source,
    `${formatBytes(node.bytes)} (${share}) in ${counted(node.blocks, "block")}`,
  ];
}

function addCell(node, depth, left, width) {
  const { kind, name, source } = frameOfNode(node);
  // A cell has little room, so the user's own frames go without their folders.
  const shortName = kind === "own" ? name.replace(/^.*\//, "") : name;
  const cell = element(
    "button",
    [shortName, formatBytes(node.bytes), source].filter(Boolean).join(" · "),
  );
  cell.tabIndex = -1;
  cell.setAttribute("aria-label", describeNode(node).filter(Boolean).join(", "));
  Object.assign(cell.style, {
    top: `${depth * CELL_HEIGHT}px`,
    left: `${100 * left}%`,
    width: `${100 * width}%`,
  });
  if (["own", "native", "label"].includes(kind)) {
    const hue =
      kind === "label" ? [...name].reduce((sum, c) => sum + c.codePointAt(0), 0) : node.key;
    cell.classList.add("coloured");
    cell.style.background = colourOf(hue, 76);
  }
  flame.nodeOfCell.set(cell, Object.assign(node, { cell, depth, left }));
  return cell;
}

// Returns the cell that fills the width.
function drawFlame() {
  flame.nodeOfCell = new Map();
  let [top, topDepth] = [flame.root, 0];
  for (const key of flame.zoom) {
    if (!top.children.has(key)) break;
    addCell(top, topDepth++, 0, 1).classList.add("caller");
    top = top.children.get(key);
  }
  const widthOf = (node) => (top.bytes ? node.bytes / top.bytes : node.blocks / top.blocks);
  const isLibrary = (node) => frameOfNode(node).kind === "library";
  addCell(top, topDepth, 0, 1).tabIndex = 0;
  // The loop takes the place of recursion, because a stack may be thousands of frames deep.
  const drawn = [top];
  for (const parent of drawn) {
    let { left } = parent;
    const children = [...parent.children.values()];
    for (const child of children.sort((a, b) => isLibrary(a) - isLibrary(b) || b.bytes - a.bytes)) {
      if (widthOf(child) >= NARROWEST_CELL) {
        addCell(child, parent.depth + 1, left, widthOf(child));
        drawn.push(child);
      }
      left += widthOf(child);
    }
  }
  byId("flame").replaceChildren();
  for (const cell of flame.nodeOfCell.keys()) byId("flame").append(cell);
  byId("flame").style.height = `${(drawn.at(-1).depth + 1) * CELL_HEIGHT}px`;
  return top.cell;
}

function zoomFlame(node) {
  flame.zoom = [];
  for (; node.parent; node = node.parent) flame.zoom.unshift(node.key);
  drawFlame().focus({ preventScroll: true });
}

// Cells were added row by row, and from left to right within each.
function neighbourOf(node, key) {
  const nodes = [...flame.nodeOfCell.values()];
  if (key === "ArrowUp") return node.parent;
  if (key === "ArrowDown") return nodes.find((other) => other.parent === node);
  const beside = nodes[nodes.indexOf(node) + (key === "ArrowLeft" ? -1 : 1)];
  return beside?.depth === node.depth ? beside : null;
}

function onCell(name, handler) {
  byId("flame").addEventListener(name, (event) => {
    const node = flame.nodeOfCell.get(event.target);
    if (node) handler(node, event);
    else hideTip();
  });
}

onCell("click", zoomFlame);
onCell("pointermove", (node, event) => showTip(describeNode(node), event));
onCell("focusin", (node) => {
  for (const cell of flame.nodeOfCell.keys()) cell.tabIndex = cell === node.cell ? 0 : -1;
  const { left, bottom } = node.cell.getBoundingClientRect();
  if (node.cell.matches(":focus-visible"))
    showTip(describeNode(node), { clientX: left, clientY: bottom });
});
onCell("keydown", (node, event) => {
  if (event.key === "Escape") zoomFlame(flame.root);
  if (!event.key.startsWith("Arrow") || event.altKey || event.metaKey) return;
  event.preventDefault();
  neighbourOf(node, event.key)?.cell.focus();
});
for (const name of ["pointerleave", "focusout"]) byId("flame").addEventListener(name, hideTip);
