// Runs an ONNX export in transformers.js, in Node and in a page, for transformers_js.py. Prints the results as JSON.
import { createReadStream, existsSync } from "node:fs";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { basename, join, resolve } from "node:path";

const [folder, task, given] = process.argv.slice(2);
const require = createRequire(resolve("package.json"));

async function use({ pipeline }, name, task, input) {
  let start = performance.now();
  const run = await pipeline(task, name);
  const loading = performance.now() - start;
  start = performance.now();
  const options = task === "text-generation" ? { max_new_tokens: 30, do_sample: false } : { pooling: "mean", normalize: true };
  const found = await run(input, options);
  const output = task === "text-generation" ? found[0].generated_text : found.tolist();
  return { output, loading, running: performance.now() - start };
}

async function inPage() {
  const server = createServer(({ url }, response) => {
    const file = join(folder, url.replace(/^\/model/, ""));
    if (url === "/") response.setHeader("content-type", "text/html").end("<!doctype html>");
    else if (!url.includes("..") && existsSync(file)) createReadStream(file).pipe(response);
    else response.writeHead(404).end();
  });
  await new Promise((ready) => server.listen(0, "127.0.0.1", ready));
  const browser = await require("playwright-core").chromium.launch({ executablePath: process.env.CHROMIUM });
  try {
    const page = await browser.newPage();
    page.on("console", (message) => console.error(message.text()));
    // The library and its WebAssembly come from node_modules, so nothing leaves this machine.
    await page.route(({ hostname }) => hostname !== "127.0.0.1", (route) => {
      const url = route.request().url();
      const file = url.includes("onnxruntime-web") ? `onnxruntime-web/dist/${basename(url)}` : "@huggingface/transformers/dist/transformers.min.js";
      return url.includes("/npm/") ? route.fulfill({ path: join("node_modules", file) }) : route.abort();
    });
    await page.goto(`http://127.0.0.1:${server.address().port}/`);
    return await page.evaluate(`import("https://cdn.jsdelivr.net/npm/@huggingface/transformers").then((library) => {
      library.env.allowLocalModels = true;
      return (${use})(library, "./model", ${JSON.stringify(task)}, ${given});
    })`);
  } finally {
    await browser.close();
    server.close();
  }
}

const node = await use(require("@huggingface/transformers"), resolve(folder), task, JSON.parse(given));
console.log(JSON.stringify({ Node: node, Chromium: await inPage() }));
