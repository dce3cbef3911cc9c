// What recorder.py, handlers.py and producer.py are to the Python systems.
// A peer's script is run as `node SCRIPT worker` or `node SCRIPT producer PORT`.
const fs = require("node:fs");
const net = require("node:net");
const readline = require("node:readline");
const { setTimeout: sleep } = require("node:timers/promises");
const { Pool } = require("pg");

const [role, port] = process.argv.slice(2);
const settings = JSON.parse(process.env.BENCHMARK_SETTINGS);
const { threads, wait_seconds } = settings.options;
const now = () => (performance.timeOrigin + performance.now()) / 1000;

const unwritten = [];
const record = async (subscriber, number) => void unwritten.push(subscriber, number, now());
const write = () =>
  unwritten.length &&
  fs.appendFileSync(`${settings.folder}/${process.pid}.tally`, new Float64Array(unwritten.splice(0)));

const pool = new Pool({ connectionString: settings.database_url, idleTimeoutMillis: 0, max: threads ?? 10 });
const handlers = {
  noop: record,
  urgent: record,
  slow: (subscriber, number) => sleep(5).then(() => record(subscriber, number)),
  wait: (subscriber, number) => sleep(wait_seconds * 1000).then(() => record(subscriber, number)),
  async insert(subscriber, number) {
    const client = await pool.connect();
    await client.query("BEGIN");
    await client.query("INSERT INTO benchmark_rows VALUES ($1, $2) ON CONFLICT DO NOTHING", [subscriber, number]);
    await client.query("COMMIT");
    client.release();
    record(subscriber, number);
  },
};

async function send(emit, { topic, start, stop, per_call, pauses }) {
  const began = now();
  const sent_at = [];
  let due = began;
  for (let first = start; first < stop; first += per_call) {
    if (pauses.length) {
      due += pauses[sent_at.length];
      await sleep(Math.max(0, due - now()) * 1000);
      sent_at.push(now());
    }
    const length = Math.min(per_call, stop - first);
    await emit(topic, Array.from({ length }, (_, index) => first + index));
  }
  return { began, seconds: now() - began, sent_at };
}

async function main({ work, prepare, emit, stored }) {
  if (role === "worker") {
    setInterval(write, 100);
    return work();
  }
  const sendAll = (request) => send(emit, request);
  const functions = { prepare, stored, emit: sendAll, emit_many: sendAll };
  const rig = net.connect(Number(port), "127.0.0.1");
  for await (const line of readline.createInterface({ input: rig })) {
    const request = JSON.parse(line);
    rig.write(JSON.stringify((await functions[request.function](request)) ?? null) + "\n");
  }
}

module.exports = { handlers, main, pool, role, settings };
