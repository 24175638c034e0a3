// Usage: node client.mjs MODEL.onnx PIXELS.rgb HEIGHT WIDTH. Prints the detections as JSON.
import { readFile } from "node:fs/promises";
import { createRequire } from "node:module";

// Unlike `import`, `require` searches NODE_PATH.
const { InferenceSession, Tensor } = createRequire(import.meta.url)("onnxruntime-node");

const [modelPath, pixelsPath, height, width] = process.argv.slice(2);
const session = await InferenceSession.create(modelPath, { intraOpNumThreads: 1 });
const image = new Tensor("uint8", await readFile(pixelsPath), [Number(height), Number(width), 3]);
const outputs = Object.entries(await session.run({ image }));
console.log(JSON.stringify(Object.fromEntries(outputs.map(([name, { data }]) => [name, Array.from(data, Number)]))));
