// Runs an ONNX file in onnxruntime-web. With no file, it prints that library's version.
import { existsSync, readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { basename, join } from "node:path";
import { createInterface } from "node:readline";

// The library is looked up from the working directory, and in NODE_PATH.
const ort = createRequire(join(process.cwd(), "index.js"))("onnxruntime-web");
const ARRAYS = {
  bool: Uint8Array, uint8: Uint8Array, int8: Int8Array, int16: Int16Array, int32: Int32Array,
  int64: BigInt64Array, float16: Float16Array, float32: Float32Array, float64: Float64Array,
};

function decodeTensor({ type, dims, data }) {
  if (!(type in ARRAYS)) throw new Error(`onnxruntime-web has no tensors of ${type}`);
  return new ort.Tensor(type, new ARRAYS[type](Uint8Array.fromBase64(data).buffer), dims);
}

function encodeTensor({ type, dims, data }) {
  return { type, dims, data: new Uint8Array(data.buffer, data.byteOffset, data.byteLength).toBase64() };
}

async function sendReply(compute) {
  const reply = await Promise.try(compute).then(
    (result) => ({ result }),
    (error) => ({ error: String(error.message ?? error) }),
  );
  process.stdout.write(`${JSON.stringify(reply)}\n`);
}

async function serveFile(path) {
  let session;
  await sendReply(async () => {
    const dataPath = `${path}.data`;
    const externalData = existsSync(dataPath) ? [{ path: basename(dataPath), data: readFileSync(dataPath) }] : [];
    ort.env.wasm.numThreads = 1;
    session = await ort.InferenceSession.create(readFileSync(path), { externalData, logSeverityLevel: 4 });
    return session.inputNames;
  });
  for await (const line of createInterface({ input: process.stdin })) {
    await sendReply(async () => {
      const inputs = Object.entries(JSON.parse(line)).map(([name, item]) => [name, decodeTensor(item)]);
      const outputs = await session.run(Object.fromEntries(inputs));
      return session.outputNames.map((name) => encodeTensor(outputs[name]));
    });
  }
}

await (process.argv[2] ? serveFile(process.argv[2]) : sendReply(() => ort.env.versions.web));
