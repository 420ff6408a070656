// Streams the answer to one question from a router. It reads the contract when it starts, so it needs no stubs.
//
//   node chat.mjs HOST:PORT "What is this?" [PICTURE]
import { readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const CONTRACT = fileURLToPath(new URL("../../proto/pdserve_proto/v1/inference.proto", import.meta.url));
// gRPC retries only a call whose answer has not begun, and waits as long as a full router asks.
const retryPolicy = {
  maxAttempts: 3,
  initialBackoff: "0.5s",
  maxBackoff: "8s",
  backoffMultiplier: 2,
  retryableStatusCodes: ["UNAVAILABLE", "RESOURCE_EXHAUSTED"],
};
const serviceConfig = { methodConfig: [{ name: [{ service: "pdserve.v1.InferenceService" }], retryPolicy }] };

const [address, question, picture, ...more] = process.argv.slice(2);
if (question === undefined || more.length) {
  console.error("usage: node chat.mjs HOST:PORT QUESTION [PICTURE]");
  process.exit(1);
}

const { v1 } = grpc.loadPackageDefinition(protoLoader.loadSync(CONTRACT, { enums: String })).pdserve;
const client = new v1.InferenceService(address, grpc.credentials.createInsecure(), {
  "grpc.service_config": JSON.stringify(serviceConfig),
});
const headers = new grpc.Metadata();
if (process.env.PDSERVE_API_KEY) headers.set("authorization", `Bearer ${process.env.PDSERVE_API_KEY}`);

try {
  const parts = [...(picture ? [{ image: { data: readFileSync(picture) } }] : []), { text: question }];
  const request = { chat: { messages: [{ role: "user", parts }] }, sampling: { temperature: 0, maxTokens: 64 } };
  for await (const event of client.generate(request, headers, { deadline: Date.now() + 300_000 })) {
    process.stdout.write(event.delta?.text ?? "");
  }
  console.log();
} catch (error) {
  // The router gives its own account of a failure. A broken connection has none.
  const [trailer] = error.metadata?.get("pdserve-error-bin") ?? [];
  const failure = trailer && v1.Error.deserialize(trailer);
  console.error(failure ? `${failure.kind}: ${failure.message}` : error.message);
  process.exitCode = 1;
} finally {
  client.close();
}
