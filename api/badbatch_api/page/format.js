// Formats numbers and times for display.

export const number = (value) => value.toLocaleString("en-US");

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function listed(items, most = 8) {
  return [...items.slice(0, most), ...(items.length > most ? ["…"] : [])].join(", ");
}

export function bytes(size) {
  const power = Math.min(3, Math.floor(Math.log2(size || 1) / 10));
  return `${(size / 1024 ** power).toFixed(power && 1)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

export function moment(iso) {
  const style = { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" };
  return new Date(iso).toLocaleString(undefined, style);
}
