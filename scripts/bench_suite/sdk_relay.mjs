// Starts an agent and forwards messages in both directions over the official SDK's streams, uninspected.
import { spawn } from "node:child_process";
import { Readable, Writable } from "node:stream";
import { ndJsonStream } from "@agentclientprotocol/sdk";

const [command, ...args] = process.argv.slice(2);
const child = spawn(command, args, { stdio: ["pipe", "pipe", "inherit"] });
const editor = ndJsonStream(Writable.toWeb(process.stdout), Readable.toWeb(process.stdin));
const agent = ndJsonStream(Writable.toWeb(child.stdin), Readable.toWeb(child.stdout));
await Promise.all([editor.readable.pipeTo(agent.writable), agent.readable.pipeTo(editor.writable)]);
