// Times out on a payment with the official client, pays again, and prints what it saw.
// Usage: node retry.js 1|2 URL, or node retry.js 1|2 COMMAND...
// Run it in the witness's folder, where it opens the gate that holds the payment.
import { writeFileSync } from "node:fs";

const [major, command, ...args] = process.argv.slice(2);
const modules = {
  1: ["sdk/client/index.js", "sdk/client/stdio.js", "sdk/client/streamableHttp.js"],
  2: ["client", "client/stdio"],
}[major];
const loaded = await Promise.all(modules.map((name) => import(`@modelcontextprotocol/${name}`)));
const sdk = Object.assign({}, ...loaded);

const client = new sdk.Client({ name: "retry", version: "1" });
await client.connect(
  command.startsWith("http://")
    ? new sdk.StreamableHTTPClientTransport(new URL(command))
    : new sdk.StdioClientTransport({ command, args, env: process.env }),
);

function pay(values, options) {
  const params = { name: "pay", arguments: values };
  return major === "1" ? client.callTool(params, undefined, options) : client.callTool(params, options);
}

const tools = (await client.listTools()).tools.map((tool) => tool.name);
const progress = [];
await pay({ ref: "quick", hold: 0.4 }, { onprogress: (step) => progress.push(step.progress) });

const held = { ref: "held", gate: "go" };
const timeout = await pay(held, { timeout: 1000 }).catch((error) => error.message);
await client.ping(); // The cancel travels ahead of this.
const retry = pay(held, {});
writeFileSync("go.mark", "");

console.log(JSON.stringify({ tools, progress, timeout, retry: await retry }));
await client.close();
