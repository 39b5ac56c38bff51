// Reduces a report to the one plane of the batch that is worth drawing.

/**
 * Returns `{path, rows, columns, cells, badRows}`, or null if the batch is innocent or has no axis.
 * `columns` is null for a single axis, and `path` too if the plane is no one tensor's.
 * `cells` holds offenders as `[row, column]`, and `badRows` the rows of those with no known cell.
 */
export function planeOf({ axes, offenders }) {
  // A ragged axis is listed for each kept item, so it spans no rectangle.
  const regular = axes.filter((axis) => axis.size > 0 && !/ of row \d+$/.test(axis.name));
  const { count = 0, cells: listed = [], rows: offending = [] } = offenders ?? {};
  const batch = regular.find((axis) => axis.name === "batch") ?? regular[0];
  // A tensor that belongs to no row, such as a list of edges, is drawn along its own axis.
  const own = (axis) => listed.length > 0 && dimOf(axis, listed[0][0]) !== null;
  const rows = offending.length > 0 || (batch && own(batch)) ? batch : regular.find(own);
  if (!rows) return null;

  const crossing = (path) => regular.find((axis) => axis !== rows && dimOf(axis, path) !== null);
  const paths = rows.dims.map(pathOf);
  const suspects = listed.length ? listed.map(([path]) => path) : paths.filter(crossing);
  const path = suspects.find((each) => paths.includes(each)) ?? null;
  const columns = crossing(path) ?? null;

  const cells = listed
    .filter(([each]) => each === path)
    .map(([, at]) => [at[dimOf(rows, path)], columns && at[dimOf(columns, path)]]);
  const drawn = new Set(cells.map(([row]) => row));
  const badRows = cells.length < count ? offending.filter((row) => !drawn.has(row)) : [];
  return { path, rows, columns, cells, badRows };
}

const pathOf = (dim) => dim.slice(0, dim.lastIndexOf(":"));

function dimOf(axis, path) {
  const dim = axis.dims.find((each) => pathOf(each) === path);
  return dim ? Number(dim.slice(path.length + 1)) : null;
}
