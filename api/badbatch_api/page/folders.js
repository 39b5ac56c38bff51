// Finds the parts of a job in a folder: a project, a saved model, badbatch's results, or a mix.
// An entry is `{path, file}`, and its path starts with the folder's name.

import { DATA_FILES } from "./contract.js";
import { bytes } from "./format.js";
import { holdsTensors, isDataFile, statedRole } from "./roles.js";

const MAX_OFFERED = 8; // files of tensors that are listed for the user to choose from
const SKIPPED = /^(\.|__|site-packages$|node_modules$)/; // folders
const ENVIRONMENT = /\/(pyvenv\.cfg|conda-meta\/[^/]*)$/;
const CAPTURED = /^(bundle|first-bad-step)(-rank\d+)?\.pt$/;
const RESULT = /^(test_reproducer\.py|test_regression\.py|report\.json|scan\.json)$/;
const WEIGHTS = /\.(safetensors|distcp)$|model.*\.bin$/;
const DESCRIBES_WEIGHTS = /config\.json$|\.index\.json$|^\.metadata$/;
const SECRET_NAME = new RegExp(DATA_FILES.secret_name, "i");

const depth = ({ path }) => path.split("/").length - 1;
const named = (pattern) => ({ file }) => pattern.test(file.name);

/** Lists the files under a dropped folder. */
export async function entriesOf(entry, path = entry.name) {
  if (entry.isFile) {
    // A link that leads nowhere is no reason to refuse its folder.
    return new Promise((done) => entry.file((file) => done([{ path, file }]), () => done([])));
  }
  const [reader, found] = [entry.createReader(), []];
  const next = () => new Promise((done, fail) => reader.readEntries(done, fail));
  for (let inner; (inner = await next()).length > 0; ) {
    const wanted = inner.filter(({ isFile, name }) => isFile || !SKIPPED.test(name));
    found.push(await Promise.all(wanted.map((each) => entriesOf(each, `${path}/${each.name}`))));
  }
  return found.flat(2);
}

export async function ofFolder(name, all) {
  const entries = usersOwn(all);
  const code = await project(name, entries.filter(({ file }) => !RESULT.test(file.name)));
  const model = await savedModel(name, entries.filter((each) => depth(each) === 1), Boolean(code));
  const loose = tensorFiles(entries.filter((each) => !model?.entries.includes(each)));
  const parts = [...loose, code, model].filter(Boolean);
  if (parts.length > 0) return parts;
  const message = `The folder ${name} holds no bundle, Python file or model.`;
  throw { message, remedy: "Choose another folder, or single files." };
}

/** Leaves out hidden folders and installed packages. */
function usersOwn(entries) {
  const environments = entries.filter(({ path }) => ENVIRONMENT.test(path));
  const roots = [...new Set(environments.map(({ path }) => path.replace(ENVIRONMENT, "/")))];
  const isHidden = (path) => path.split("/").slice(1, -1).some((folder) => SKIPPED.test(folder));
  return entries.filter(({ path }) => !isHidden(path) && !roots.some((root) => path.startsWith(root)));
}

/** The Python files. Each file that they could open is an extra, which goes if they name it. */
async function project(name, all) {
  const entries = all.filter(named(/^[^.].*\.py$/));
  if (entries.length === 0) return null;
  const sources = await Promise.all(entries.map(({ file }) => file.text()));
  const words = new Set(sources.flatMap((source) => source.split(/[\s"'`/\\]+/)));
  const extras = all.filter(({ file }) => isDataFile(file.name)).map((entry) => {
    const [isNamed, doubt] = [words.has(entry.file.name), whyItStays(entry)];
    return { ...entry, isNamed, doubt, isSent: isNamed && !doubt };
  });
  extras.sort((a, b) => b.isNamed - a.isNamed || depth(a) - depth(b));
  return { name: `${name}.zip`, role: "code", entries, extras };
}

function whyItStays({ path, file }) {
  if (path.split("/").slice(1).some((name) => SECRET_NAME.test(name))) return "may hold a secret";
  return file.size > DATA_FILES.max_bytes ? `has ${bytes(file.size)}` : null;
}

/** Among code, weights make a model only beside a config that transformers wrote. */
async function savedModel(name, top, hasCode) {
  const weights = top.filter(named(WEIGHTS));
  const config = top.find(named(/^config\.json$/));
  if (weights.length === 0) return null;
  if (hasCode && !(await config?.file.text())?.includes('"model_type"')) return null;
  const entries = [...top.filter(named(DESCRIBES_WEIGHTS)), ...weights];
  const role = config ? "model" : "state";
  // A bundle may have its model already, so a project's own is only offered.
  return hasCode ? { name: `${name}-model.zip`, entries } : { name: `${name}.zip`, role, entries };
}

/** The bundles that badbatch wrote, best first, and then the other tensors at the top. */
function tensorFiles(entries) {
  const current = entries.filter(({ path }) => !/\/earlier\/.*\//.test(path));
  // A first bad step is a last resort: where the script went on to crash, it is the bundle too.
  const isStep = named(/^first/);
  const captured = current.filter(named(CAPTURED)).sort(
    (a, b) => depth(a) - depth(b) || isStep(a) - isStep(b) || a.file.lastModified - b.file.lastModified,
  );
  const isOther = (each) => depth(each) === 1 && holdsTensors(each.file.name) && !captured.includes(each);
  const others = current.filter(isOther).filter(({ file }) => !captured.length || file.name !== "minimal.pt");
  const parts = [...captured, ...others].map(({ path, file }) => {
    return { name: path, mayBeBundle: statedRole(file.name) === "bundle", file };
  });
  return parts.sort((a, b) => b.mayBeBundle - a.mayBeBundle).slice(0, MAX_OFFERED);
}
