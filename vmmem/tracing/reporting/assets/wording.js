"use strict";
// Text and tips. Names from the trace only ever go in text nodes, so they cannot become markup.

const byId = (id) => document.getElementById(id);

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

// Ties round to even, as they do in the tables that Python writes.
const decimals = (least, most) =>
  new Intl.NumberFormat("en", {
    minimumFractionDigits: least,
    maximumFractionDigits: most,
    roundingMode: "halfEven",
  }).format;
const [oneDecimal, upToTwoDecimals, threeDecimals] = [
  decimals(1, 1),
  decimals(0, 2),
  decimals(3, 3),
];

const formatCount = (count) => BigInt(count).toLocaleString("en");
const counted = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatShare = (bytes, total) => `${oneDecimal((100 * bytes) / Math.max(total, 1))}%`;

function formatBytes(bytes, formatNumber = oneDecimal) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  const number = power ? formatNumber(bytes / 1024 ** power).replaceAll(",", "") : bytes;
  return `${number} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function showTip(lines, { clientX, clientY }) {
  const tip = byId("tip");
  tip.textContent = lines.filter(Boolean).join("\n");
  tip.hidden = !tip.textContent;
  const beside = (at, size, room) => Math.max(at + 14 + size < room ? at + 14 : at - 14 - size, 0);
  tip.style.left = `${beside(clientX, tip.offsetWidth, innerWidth)}px`;
  tip.style.top = `${beside(clientY, tip.offsetHeight, innerHeight)}px`;
}

function hideTip() {
  byId("tip").hidden = true;
}
