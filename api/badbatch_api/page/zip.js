// Packs files into a zip without compressing them, which is how a folder is sent.

export const MAX_BYTES = 2 ** 32 - 2 ** 20; // without the 64-bit extension

const CRC = Uint32Array.from({ length: 256 }, (_, value) => {
  for (let bit = 0; bit < 8; bit++) value = (value >>> 1) ^ (value & 1 ? 0xedb88320 : 0);
  return value;
});

async function checksum(file) {
  let sum = ~0;
  const reader = file.stream().getReader();
  for (let read; !(read = await reader.read()).done; ) {
    const block = read.value;
    for (let at = 0; at < block.length; at++) sum = (sum >>> 8) ^ CRC[(sum ^ block[at]) & 255];
  }
  return ~sum >>> 0;
}

/** Takes `[bytes, value]` pairs, and writes each little-endian. */
const packed = (...fields) =>
  Uint8Array.from(fields.flatMap(([size, x]) => [0, 8, 16, 24].slice(0, size).map((n) => x >>> n)));

/** `entries` holds `[path, File]` pairs. The files are not copied into memory. */
export async function zipped(entries) {
  const [body, directory] = [[], []];
  let [offset, listed] = [0, 0];
  for (const [path, file] of entries) {
    const name = new TextEncoder().encode(path);
    // Version 2.0, names in UTF-8, stored, at midnight on 1 January 1980.
    const how = [[2, 20], [2, 0x800], [2, 0], [2, 0], [2, 33]];
    const sizes = [[4, await checksum(file)], [4, file.size], [4, file.size], [2, name.length], [2, 0]];
    body.push(packed([4, 0x04034b50], ...how, ...sizes), name, file);
    const place = [[2, 0], [2, 0], [2, 0], [4, 0], [4, offset]];
    directory.push(packed([4, 0x02014b50], [2, 20], ...how, ...sizes, ...place), name);
    offset += 30 + name.length + file.size;
    listed += 46 + name.length;
  }
  const count = [2, entries.length];
  const end = packed([4, 0x06054b50], [4, 0], count, count, [4, listed], [4, offset], [2, 0]);
  return new Blob([...body, ...directory, end]);
}
