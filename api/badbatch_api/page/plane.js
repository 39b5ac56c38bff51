// Reduces a report to the one plane of the batch that is worth drawing.

/**
 * Returns `{path, rows, columns, cells, marked}`, or null if the batch has no axis.
 * `columns` is null for a single axis. `cells` holds the offenders as `[row, column]`, where a
 * null column stands for the whole row. `marked` is how many offenders those account for.
 */
export function planeOf({ axes, offenders }) {
  // A ragged axis is listed for each kept item, so it spans no rectangle.
  const regular = axes.filter((axis) => axis.size > 0 && !isRagged(axis));
  const rows = regular.find((axis) => axis.name === "batch") ?? regular[0];
  if (!rows) return null;

  const listed = offenders?.cells ?? [];
  const others = regular.filter((axis) => axis !== rows);
  const crossing = (path) => others.find((axis) => dimOf(axis, path) !== null);
  const paths = rows.dims.map(pathOf);
  const culprit = listed.map(([path]) => path).find((path) => paths.includes(path));
  const path = culprit ?? paths.find(crossing) ?? paths[0];
  const columns = crossing(path) ?? null;

  if (!culprit) {
    const cells = (offenders?.rows ?? []).map((row) => [row, null]);
    return { path, rows, columns, cells, marked: null };
  }
  const cells = listed
    .filter(([each]) => each === path)
    .map(([, at]) => [at[dimOf(rows, path)], columns && at[dimOf(columns, path)]]);
  return { path, rows, columns, cells, marked: cells.length };
}

const isRagged = (axis) => / of /.test(axis.name);

const pathOf = (dim) => dim.slice(0, dim.lastIndexOf(":"));

function dimOf(axis, path) {
  const dim = axis.dims.find((each) => pathOf(each) === path);
  return dim ? Number(dim.slice(path.length + 1)) : null;
}
