// Turns chosen files and folders into the parts of a job, and guesses which part each one is.
// A part is `{name, kind, size}`, with a `file`, or for a folder its `entries` as `[path, File]`.

import { MAX_BYTES, zipped } from "./zip.js";

export const KINDS = {
  bundle: "bundle",
  code: "code, or a file that it opens",
  log: "error log",
  model: "model",
  state: "weights",
};

const CODE = /\.(py|zip|json|ya?ml|toml|ini|cfg|csv|tsv|model)$|^(vocab|merges).*\.txt$/i;
const OF_A_MODEL = /(^|\/)[^/]*(config\.json|\.index\.json|\.safetensors|model[^/]*\.bin)$/;
const SKIPPED = /(^|\/)(\.|__pycache__\/|site-packages\/|node_modules\/)/;

export function ofFile(file, others) {
  return { name: file.name, kind: guess(file.name, others), size: file.size, file };
}

function guess(name, others) {
  if (CODE.test(name)) return "code";
  if (/\.(log|txt|out|err)$/i.test(name)) return "log";
  const isSecond = others.some(({ kind }) => kind === "bundle");
  return isSecond || name.endsWith(".safetensors") ? "state" : "bundle";
}

/** Of a project it takes only the Python files, and of a saved model its configs and weights. */
export function ofFolder(name, all) {
  const atTop = all.filter(([path]) => path.split("/").length === 2 && OF_A_MODEL.test(path));
  const isModel = atTop.some(([path]) => /\.(safetensors|bin)$/.test(path));
  const hasConfig = atTop.some(([path]) => path === `${name}/config.json`);
  const isCode = ([path]) => path.endsWith(".py") && !SKIPPED.test(path.slice(name.length));
  const entries = isModel ? atTop : all.filter(isCode);
  const size = entries.reduce((sum, [, file]) => sum + file.size, 0);
  if (entries.length === 0 || size > MAX_BYTES) {
    throw size
      ? { message: `The folder ${name} is over 4 GiB.`, remedy: "Zip it yourself, and add the zip." }
      : { message: `The folder ${name} holds no Python file or model.`, remedy: "Add single files." };
  }
  const kind = isModel ? (hasConfig ? "model" : "state") : "code";
  return { name: `${name}.zip`, kind, size, entries };
}

/** Lists the files under a dropped folder. */
export async function entriesOf(entry, path = entry.name) {
  if (entry.isFile) return [[path, await new Promise((done, fail) => entry.file(done, fail))]];
  const [reader, found] = [entry.createReader(), []];
  const next = () => new Promise((done, fail) => reader.readEntries(done, fail));
  for (let inner; (inner = await next()).length > 0; ) {
    for (const each of inner.filter(({ name }) => !SKIPPED.test(`${name}/`))) {
      found.push(...(await entriesOf(each, `${path}/${each.name}`)));
    }
  }
  return found;
}

export const contentOf = ({ file, entries }) => file ?? zipped(entries);

/** A browser refuses to send a file that has changed, and reports that as a network error. */
export async function requireUnchanged(parts) {
  for (const { name, file, entries } of parts) {
    for (const [path, each] of entries ?? [[name, file]]) {
      await each.slice(0, 1).arrayBuffer().catch(() => {
        const message = `${path} has changed since you chose it, or cannot be read.`;
        throw { message, remedy: "Add it again." };
      });
    }
  }
}
