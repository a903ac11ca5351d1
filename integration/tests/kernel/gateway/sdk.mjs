// Drives a real server with the official client, and prints a line for each step: sdk.mjs SCENARIO COMMAND...
import { readFileSync, writeFileSync } from "node:fs";
import { pathToFileURL } from "node:url";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import * as types from "@modelcontextprotocol/sdk/types.js";

const [scenario, command, ...args] = process.argv.slice(2);
const work = process.cwd();
const capabilities = { roots: {}, sampling: {}, elicitation: { form: {} } };
const client = new Client({ name: "sdk", version: "1" }, { capabilities });
const sorted = (_, it) => (it?.constructor === Object ? Object.fromEntries(Object.entries(it).sort()) : it);
const show = (step, value) => console.log(step, JSON.stringify(value, sorted));
const call = async (name, input = {}, options) =>
  show(name, await client.callTool({ name, arguments: input }, undefined, options));
const notified = (schema) => new Promise((resolve) => client.setNotificationHandler(schema, resolve));

client.setRequestHandler(types.ListRootsRequestSchema, () => ({ roots: [{ uri: pathToFileURL(work).href }] }));
client.setRequestHandler(types.CreateMessageRequestSchema, () => ({
  model: "scripted",
  role: "assistant",
  content: { type: "text", text: "sampled" },
}));
client.setRequestHandler(types.ElicitRequestSchema, ({ params }) => ({
  action: "accept",
  content: params.requestedSchema.properties.decision ? { decision: "allow once" } : { name: "Test" },
}));

const scenarios = {
  async filesystem() {
    await call("list_allowed_directories");
    await call("create_directory", { path: `${work}/new` });
    await call("write_file", { path: `${work}/new/a b.txt`, content: `made in ${work}\n` });
    await call("edit_file", { path: "new/a b.txt", edits: [{ oldText: "made", newText: "edited" }] });
    await call("move_file", { source: `${work}/new/a b.txt`, destination: `${work}/new/c.txt` });
    show("landed", readFileSync("new/c.txt", "utf8"));
    writeFileSync("new/c.txt", "by the user");
    await call("read_multiple_files", { paths: [`${work}/new/c.txt`] });
    await call("search_files", { path: work, pattern: "**/*.txt" });
    await call("directory_tree", { path: `${work}/new` });
    await call("read_text_file", { path: `${work}/missing` });
    await call("read_text_file", { path: `${work}/.env` });
  },
  async everything() {
    await call("get-sum", { a: 1.5, b: 2 });
    await call("get-tiny-image");
    await call("get-structured-content", { location: "Chicago" });
    await call("get-resource-links", { count: 2 });
    await call("get-roots-list");
    await call("trigger-sampling-request", { prompt: "hello" });
    await call("trigger-elicitation-request");
    const steps = [];
    const onprogress = ({ progress }) => steps.push(progress);
    await call("trigger-long-running-operation", { duration: 0.6, steps: 2 }, { onprogress });
    show("progress", steps[0]);
    const abort = new AbortController();
    const options = { signal: abort.signal, onprogress: () => abort.abort() };
    await call("trigger-long-running-operation", { duration: 1, steps: 5 }, options).catch(() => show("cancelled"));
    const { resources } = await client.listResources();
    show("resource", await client.readResource({ uri: resources[0].uri }));
    show("templates", await client.listResourceTemplates());
    show("prompt", await client.getPrompt({ name: "args-prompt", arguments: { city: "Oslo" } }));
    const ref = { type: "ref/prompt", name: "completable-prompt" };
    show("completion", await client.complete({ ref, argument: { name: "department", value: "E" } }));
    await client.setLoggingLevel("debug");
    await client.subscribeResource({ uri: resources[0].uri });
    const updated = notified(types.ResourceUpdatedNotificationSchema);
    await client.callTool({ name: "toggle-subscriber-updates", arguments: {} });
    show("updated", await updated);
    await client.callTool({ name: "toggle-subscriber-updates", arguments: {} });
    const research = { name: "simulate-research-query", arguments: { topic: "tasks" } };
    for await (const { type, result } of client.experimental.tasks.callToolStream(research)) {
      if (type === "result" || type === "error") show(`task ${type}`, result?.content);
    }
    show("instructions", client.getInstructions() !== undefined);
  },
};

await client.connect(new StdioClientTransport({ command, args }));
await client.ping();
show("tools", await client.listTools());
await scenarios[scenario]();
await client.close();
