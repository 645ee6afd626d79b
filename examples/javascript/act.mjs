// Act from an exported policy with onnxruntime-web, and check the result against the file's own examples.
//
//   sb3-axiom info policy.onnx --json > policy.json
//   node act.mjs policy.onnx policy.json
//
// In a browser, give InferenceSession.create the file's URL.
import { readFile } from "node:fs/promises";
import * as ort from "onnxruntime-web";

const [modelPath, metadataPath] = process.argv.slice(2);
ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(await readFile(modelPath));

const ARRAYS = {
  float32: (values) => Float32Array.from(values),
  int64: (values) => BigInt64Array.from(values, BigInt),
  uint8: (values) => Uint8Array.from(values),
  bool: (values) => Uint8Array.from(values),
};

/** Every output as flat numbers, from nested lists by input name whose first axis is the batch. */
async function act(observations) {
  const feeds = {};
  for (const { name, type, shape } of session.inputMetadata) {
    const batch = observations[name];
    feeds[name] = new ort.Tensor(type, ARRAYS[type](batch.flat(Infinity)), [batch.length, ...shape.slice(1)]);
  }
  const results = await session.run(feeds);
  if (!results.valid.data.every(Boolean)) {
    throw new Error("an observation has a NaN, a value out of range or no legal action");
  }
  return Object.fromEntries(Object.entries(results).map(([name, { data }]) => [name, Array.from(data, Number)]));
}

// onnxruntime-web does not read a file's metadata, so that comes as JSON.
const { examples } = JSON.parse(await readFile(metadataPath, "utf8"));
for (const { inputs, outputs } of examples) {
  const results = await act(inputs);
  for (const [name, nested] of Object.entries(outputs)) {
    const expected = nested.flat(Infinity).map(Number);
    if (!expected.every((value, i) => Math.abs(results[name][i] - value) <= 1e-4 * (1 + Math.abs(value)))) {
      throw new Error(`${name} is ${results[name]}, and should be ${expected}`);
    }
  }
  console.log(`action: ${results.action}`);
}
console.log(`All ${examples.length} examples match.`);
