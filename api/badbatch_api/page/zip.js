// Packs files into a zip without compressing them, which is how a folder is sent.

const VERSION = [2, 45]; // has 64-bit sizes, which a folder of weights needs
const WIDE = [4, 0xffffffff]; // stands for a number that is given in 64 bits elsewhere

const CRC = Uint32Array.from({ length: 256 }, (_, value) => {
  for (let bit = 0; bit < 8; bit++) value = (value >>> 1) ^ (value & 1 ? 0xedb88320 : 0);
  return value;
});

async function checksum(file, signal) {
  let sum = ~0;
  const reader = file.stream().getReader();
  for (let read; !(read = await reader.read()).done; ) {
    signal?.throwIfAborted();
    const block = read.value;
    for (let at = 0; at < block.length; at++) sum = (sum >>> 8) ^ CRC[(sum ^ block[at]) & 255];
  }
  return ~sum >>> 0;
}

/** Takes `[bytes, value]` pairs, and writes each little-endian. */
function packed(...fields) {
  const bytesOf = ([size, value]) => Array.from({ length: size }, (_, at) => (value / 256 ** at) % 256);
  return Uint8Array.from(fields.flatMap(bytesOf));
}

/** `entries` holds `{path, file}`. The files are not copied into memory. */
export async function zipped(entries, signal) {
  const [body, directory] = [[], []];
  let [offset, listed] = [0, 0];
  for (const { path, file } of entries) {
    const name = new TextEncoder().encode(path);
    // Names in UTF-8, stored, at midnight on 1 January 1980.
    const how = [VERSION, [2, 0x800], [2, 0], [2, 0], [2, 33], [4, await checksum(file, signal)]];
    const header = (kind, wide, ...rest) => {
      const extra = packed([2, 1], [2, 8 * wide.length], ...wide.map((value) => [8, value]));
      const fixed = packed(...kind, ...how, WIDE, WIDE, [2, name.length], [2, extra.length], ...rest);
      return new Uint8Array([...fixed, ...name, ...extra]);
    };
    const local = header([[4, 0x04034b50]], [file.size, file.size]);
    const central = header([[4, 0x02014b50], VERSION], [file.size, file.size, offset], [10, 0], WIDE);
    body.push(local, file);
    directory.push(central);
    offset += local.length + file.size;
    listed += central.length;
  }
  return new Blob([...body, ...directory, ending(entries.length, listed, offset)]);
}

/** The 64-bit record of the directory, the pointer to it, and the old record that defers to it. */
function ending(count, size, offset) {
  return packed(
    ...[[4, 0x06064b50], [8, 44], VERSION, VERSION, [8, 0], [8, count], [8, count], [8, size], [8, offset]],
    ...[[4, 0x07064b50], [4, 0], [8, offset + size], [4, 1]],
    ...[[4, 0x06054b50], [4, 0], [2, 0xffff], [2, 0xffff], WIDE, WIDE, [2, 0]],
  );
}
