// The table of the owners at the picked moment.

const MOST_ROWS_BENEATH = 12;
const MOST_LABELS_NAMED = 3;
const showsLabels = data.hasStacks && data.labels.length > 1;
const COLUMNS = ["Size", "Share", "Blocks"].concat(
  data.hasStacks ? ["Line", "Source"] : ["Label"],
  showsLabels ? ["Labels"] : [],
);

function tableRow({ bytes, blocks }, total, ...texts) {
  const cells = [formatBytes(bytes), formatShare(bytes, total), formatCount(blocks), ...texts];
  return element("tr", ...COLUMNS.map((_, column) => element("td", cells[column] ?? "")));
}

// Rows for the first `most` groups, and one for the rest, so that they add up to the whole.
function rowsWithRest(groups, most, total, noun, rowsOf) {
  const rest = groups.slice(most);
  const restRows = rest.length
    ? [tableRow(sumOf(rest), total, `(${counted(rest.length, noun)})`)]
    : [];
  return [...groups.slice(0, most).flatMap(rowsOf), ...restRows];
}

function nameLabels(holdings) {
  const labels = groupBy(holdings, labelOf)
    .map(({ key }) => key)
    .filter(Boolean);
  const others = labels.length - MOST_LABELS_NAMED;
  return (
    labels.slice(0, MOST_LABELS_NAMED).join(", ") +
    (others > 0 ? ` and ${formatCount(others)} more` : "")
  );
}

const libraryFramesOf = (holder) => stackOf(holder).slice(0, lineDepthOf(holder));

// A library frame's name, which unfolds to show the calls that led to it from the line.
function nameWithCallers({ key, holdings }) {
  const paths = groupBy(holdings, (holder) => libraryFramesOf(holder).join());
  const callers = libraryFramesOf(paths[0].holdings[0].holder).slice(1);
  const lines = callers.map((frame) => `from ${frames[frame].name}`);
  if (paths.length > 1)
    lines.push(
      `This path holds ${formatBytes(paths[0].bytes)}, the most of ${formatCount(paths.length)}.`,
    );
  if (!lines.length) return frames[key].name;
  return element(
    "details",
    element("summary", frames[key].name),
    ...lines.map((line) => element("div", line)),
  );
}

// A row for each innermost library frame beneath a line.
function rowsBeneath(line, total) {
  const innermost = groupBy(line.holdings, (holder) => libraryFramesOf(holder)[0]);
  const rows = rowsWithRest(innermost, MOST_ROWS_BENEATH, total, "more frame", (frame) => {
    const texts =
      frame.key === undefined
        ? ["(the line itself)", ""]
        : [nameWithCallers(frame), frames[frame.key].source];
    return tableRow(frame, total, ...texts, nameLabels(frame.holdings));
  });
  for (const row of rows) row.className = "beneath";
  return rows;
}

// Returns whether some owners are left for "Show more". The buttons' values are their owners.
function drawTable(holdings, mostRows, opened) {
  const owners = groupBy(holdings, (holder) => ownerOf[holder]);
  const total = sumOf(holdings).bytes;
  const noun = data.hasStacks ? "more line" : "more label";
  const rows = rowsWithRest(owners, mostRows, total, noun, (owner) => {
    const swatch = Object.assign(element("span"), { className: "swatch" });
    swatch.style.background = colourOf(owner.key, 60);
    const button = Object.assign(element("button", swatch, ownerName(owner.key)), {
      value: owner.key,
    });
    button.setAttribute("aria-expanded", owner.key === opened);
    if (!data.hasStacks) return tableRow(owner, total, button);
    const row = tableRow(
      owner,
      total,
      button,
      frames[owner.key].source,
      nameLabels(owner.holdings),
    );
    return owner.key === opened ? [row, ...rowsBeneath(owner, total)] : row;
  });
  const head = element("thead", element("tr", ...COLUMNS.map((name) => element("th", name))));
  const content = rows.length
    ? [head, element("tbody", ...rows)]
    : [element("caption", "No block is live.")];
  byId("lines").replaceChildren(...content);
  return owners.length > mostRows;
}
