// Renders /openapi.json as the page at /docs.

import { h, show } from "./dom.js";
import { card, prose, table } from "./widgets.js";

function typeOf(schema) {
  if (schema.$ref) return schema.$ref.split("/").at(-1);
  if (schema.anyOf) return schema.anyOf.map(typeOf).join(" or ");
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" or ");
  if (schema.prefixItems) return `[${schema.prefixItems.map(typeOf).join(", ")}]`;
  if (schema.items) return `list of ${typeOf(schema.items)}`;
  return schema.format === "binary" ? "file" : schema.type;
}

function field(name, schema, required, description = schema.description) {
  const example = schema.examples && h("div.soft", "Such as ", h("code", `${schema.examples[0]}`));
  const kind = h("span.soft", typeOf(schema), required && ", required");
  return [h("code", name), kind, [prose(description), example]];
}

function fields(heading, { properties, required = [] }) {
  const row = ([name, schema]) => field(name, schema, required.includes(name));
  return table([heading, "Type", "Meaning"], Object.entries(properties).map(row));
}

function answer([status, { description, content = {} }]) {
  const examples = Object.values(content).flatMap((media) => Object.values(media.examples ?? {}));
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));
  const badge = h(status < 400 ? "span.badge.good" : "span.badge.bad", status);
  const summary = [badge, " ", prose(description)];
  if (!examples.length) return h("p", summary);
  const samples = examples.map(({ value }) => h("pre", { tabindex: 0 }, text(value)));
  return h("details", h("summary", summary), samples);
}

function body([mediaType, { schema }]) {
  if (schema?.properties) return fields("Part", schema);
  return h("p.soft", "The body is ", h("code", mediaType), schema && `: ${typeOf(schema)}`);
}

function operation(path, [verb, { description, parameters, requestBody, responses }]) {
  const parameter = (each) => field(each.name, each.schema, each.required, each.description);
  return card(
    [h("span.badge.busy", verb.toUpperCase()), " ", h("code", path)],
    h("p", prose(description)),
    parameters && table(["Parameter", "Type", "Meaning"], parameters.map(parameter)),
    Object.entries(requestBody?.content ?? {}).map(body),
    Object.entries(responses).map(answer),
  );
}

function model([name, schema]) {
  const body = schema.properties ? fields("Field", schema) : h("p.soft", typeOf(schema));
  return card(name, h("p", prose(schema.description)), body);
}

const { info, paths, components } = await (await fetch("/openapi.json")).json();
show(
  document.querySelector("main"),
  h("h1", "The HTTP API"),
  h("p", info.summary, " ", prose(info.description)),
  Object.entries(paths).map(([path, verbs]) =>
    Object.entries(verbs).map((verb) => operation(path, verb)),
  ),
  h("h1", "Models"),
  Object.entries(components.schemas).map(model),
);
