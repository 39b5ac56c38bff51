// Makes a job from texts and parts.

import { JOBS, transmit } from "./api.js";
import { contentOf } from "./parts.js";
import { goesInPieces, sendPieces } from "./pieces.js";

/** Resolves to the new job. `onProgress` gets the bytes that are done, and the bytes in all. */
export async function submit(texts, parts, onProgress, signal) {
  const files = new Map();
  for (const part of parts) files.set(part, await contentOf(part, signal));
  const total = [...files.values()].reduce((sum, { size }) => sum + size, 0);

  async function attempt() {
    const body = new FormData();
    let done = 0;
    const onSent = (sent) => onProgress(Math.min(done + sent, total), total);
    for (const pair of texts) body.append(...pair);
    for (const [{ role }, file] of files) {
      const isLarge = goesInPieces(file);
      body.append(role, isLarge ? await sendPieces(file, onSent, signal) : file);
      if (isLarge) done += file.size;
    }
    return transmit("POST", JOBS, body, onSent, signal);
  }

  // The server may have dropped a piece since it was asked.
  return attempt().catch((error) => (error.code === "missing_piece" ? attempt() : Promise.reject(error)));
}
