// The task in Mastra, with no memory, storage or tracing. It takes jobs as jobs.py does.
import { createHash } from "node:crypto";
import { createInterface } from "node:readline";

import { openai } from "@ai-sdk/openai";
import { Agent } from "@mastra/core/agent";
import { createTool } from "@mastra/core/tools";
import { z } from "zod";

const lookup = createTool({
  id: "lookup",
  description: "Look a key up.",
  inputSchema: z.object({ key: z.string() }),
  execute: async ({ key }) => createHash("shake128", { outputLength: 500 }).update(key).digest("hex"),
});
const agent = new Agent({
  id: "overhead",
  name: "overhead",
  instructions: "",
  model: openai.chat("scripted"),
  tools: { lookup },
});
const maxSteps = JSON.parse(process.argv[2]).steps + 1;

async function run(question, stream) {
  if (!stream) return (await agent.generate(question, { maxSteps })).text;
  let text = "";
  for await (const piece of (await agent.stream(question, { maxSteps })).textStream) text += piece;
  return text;
}

const now = () => (performance.timeOrigin + performance.now()) / 1000;
console.log = console.info = console.error;
for await (const line of createInterface({ input: process.stdin })) {
  const job = JSON.parse(line);
  const [began, before] = [now(), process.cpuUsage()];
  const answers = await Promise.all(job.questions.map((question) => run(question, job.stream)));
  const { user, system } = process.cpuUsage(before);
  const taken = { began, cpu: (user + system) / 1e6, wall: now() - began };
  process.stdout.write(JSON.stringify({ ...taken, answers, notes: {} }) + "\n");
}
process.exit(0);
