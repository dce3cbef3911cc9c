// Medusa's Redis bus: one BullMQ job for each event, which runs all of its subscribers.
// `node medusa.js worker` stands in for recorder.py and handlers.py; `node medusa.js producer PORT` for producer.py.
const fs = require("node:fs");
const net = require("node:net");
const readline = require("node:readline");
const { setTimeout: sleep } = require("node:timers/promises");
const EventBus = require("@medusajs/event-bus-redis/dist/services/event-bus-redis").default;
const Redis = require("ioredis");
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

// A job runs its subscribers side by side. Handlers that insert are bounded by the pool instead.
const jobsAtOnce = settings.topics.wait ? Math.ceil(threads / settings.topics.wait) : 50;
const bus = new EventBus(
  {
    logger: { info() {}, warn: console.warn, error: console.error },
    eventBusRedisConnection: new Redis(settings.broker_url, { maxRetriesPerRequest: null }),
    eventBusRedisWorkerOptions: { concurrency: settings.tuning === "urgent" ? 1 : jobsAtOnce },
  },
  {},
  { worker_mode: role === "worker" ? "worker" : "server" },
);
for (const [topic, subscribers] of Object.entries(settings.topics)) {
  for (let subscriber = 0; subscriber < subscribers; subscriber++) {
    bus.subscribe(topic, (event) => handlers[topic](subscriber, event.data.number));
  }
}

async function send({ topic, start, stop, per_call, pauses }) {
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
    const events = Array.from({ length }, (_, index) => ({ name: topic, data: { number: first + index } }));
    await bus.emit(events, topic === "urgent" ? { priority: 10 } : {});
  }
  return { began, seconds: now() - began, sent_at };
}

async function answerTheRig() {
  const functions = { prepare: () => null, stored: () => bus.queue_.count(), emit: send, emit_many: send };
  const rig = net.connect(Number(port), "127.0.0.1");
  for await (const line of readline.createInterface({ input: rig })) {
    const request = JSON.parse(line);
    rig.write(JSON.stringify(await functions[request.function](request)) + "\n");
  }
}

if (role === "worker") {
  setInterval(write, 100);
  bus.__hooks.onApplicationStart();
} else {
  answerTheRig();
}
