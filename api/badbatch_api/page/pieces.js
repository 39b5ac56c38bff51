// Sends a large file in pieces, and of those only the ones that the server lacks.

import { outlasting, request, transmit } from "./api.js";
import { LIST_TYPE, PIECES, PIECE_BYTES } from "./contract.js";

/** A browser computes digests only for a page from HTTPS or loopback. */
export const goesInPieces = (file) => file.size > PIECE_BYTES && Boolean(crypto.subtle);

/** Resolves to the file that stands for `file` in the form. `onProgress` gets the bytes done. */
export async function sendPieces(file, onProgress, signal) {
  const digests = [];
  for (let at = 0; at < file.size; at += PIECE_BYTES) {
    const piece = await file.slice(at, at + PIECE_BYTES).arrayBuffer();
    const digest = await digestOf(piece);
    await outlasting(() => sendPiece(piece, digest, (sent) => onProgress(at + sent), signal), signal);
    onProgress(at + piece.byteLength);
    digests.push(digest);
  }
  return new File([digests.join("\n")], file.name, { type: LIST_TYPE });
}

async function sendPiece(piece, digest, onProgress, signal) {
  const body = new Blob([JSON.stringify({ digests: [digest] })], { type: "application/json" });
  const missing = await (await request(`${PIECES}/missing`, { method: "POST", body, signal })).json();
  if (missing.digests.length > 0) await transmit("PUT", `${PIECES}/${digest}`, piece, onProgress, signal);
}

async function digestOf(piece) {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", piece));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
