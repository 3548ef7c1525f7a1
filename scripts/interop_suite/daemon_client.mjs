// Exposes Qwen's DaemonClient over stdio: each input line is a call, each output line its result or error.
// Usage, from the SDK's installation directory: node daemon_client.mjs URL TOKEN
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const { DaemonClient, DaemonHttpError } = createRequire(`${process.cwd()}/`)("@qwen-code/sdk/daemon");
const [baseUrl, token] = process.argv.slice(2);
const client = new DaemonClient({ baseUrl, token });

// Sends a prompt, selects `optionKind` in each permission request, and collects the turn's events.
async function runTurn({ sessionId, clientId }, optionKind) {
  const prompt = [{ type: "text", text: "Follow the script." }];
  const [{ stopReason }, events] = await Promise.all([
    client.prompt(sessionId, { prompt }, undefined, clientId),
    collectEvents(sessionId, clientId, optionKind),
  ]);
  return { stopReason, events };
}

async function collectEvents(sessionId, clientId, optionKind) {
  const events = [];
  for await (const event of client.subscribeEvents(sessionId, { lastEventId: 0 })) {
    events.push(event);
    if (event.type === "permission_request") {
      const { optionId } = event.data.options.find((option) => option.kind === optionKind);
      const response = { outcome: { outcome: "selected", optionId } };
      await client.respondToSessionPermission(sessionId, event.data.requestId, response, clientId);
    }
    if (event.type === "turn_complete" || event.type === "turn_error") break;
  }
  return events;
}

for await (const line of createInterface({ input: process.stdin })) {
  const { method, args, workspace } = JSON.parse(line);
  const target = workspace ? client.workspaceById(workspace) : client;
  try {
    const result = await (method === "turn" ? runTurn(...args) : target[method](...args));
    console.log(JSON.stringify({ result: result ?? null }));
  } catch (error) {
    if (!(error instanceof DaemonHttpError)) throw error;
    console.log(JSON.stringify({ error: { status: error.status, body: error.body } }));
  }
}
process.exit();
