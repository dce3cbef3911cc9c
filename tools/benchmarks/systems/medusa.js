// Medusa's Redis bus: one BullMQ job for each event, which runs all of its subscribers side by side.
const EventBus = require("@medusajs/event-bus-redis/dist/services/event-bus-redis").default;
const Redis = require("ioredis");
const { handlers, main, role, settings } = require("./node.js");

// Handlers that insert are bounded by their pool of connections instead.
const jobsAtOnce = settings.topics.wait ? Math.ceil(settings.options.threads / settings.topics.wait) : 50;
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

main({
  work: () => bus.__hooks.onApplicationStart(),
  prepare() {},
  emit: (topic, numbers) =>
    bus.emit(
      numbers.map((number) => ({ name: topic, data: { number } })),
      topic === "urgent" ? { priority: 10 } : {},
    ),
  stored: () => bus.queue_.count(),
});
