// Graphile Worker: one PostgreSQL job for each subscriber.
const { Logger, makeWorkerUtils, run } = require("graphile-worker");
const { handlers, main, pool, settings } = require("./node.js");

const BATCHED = { completeJobBatchDelay: 0, failJobBatchDelay: 0 };
const TUNINGS = {
  throughput: { concurrentJobs: 24, maxPoolSize: 25, localQueue: { size: 500 }, ...BATCHED },
  idle: { concurrentJobs: 24, maxPoolSize: 25, localQueue: { size: 500 }, ...BATCHED },
  urgent: { concurrentJobs: 1, ...BATCHED },
};
const logger = new Logger(() => (level, message) => level === "error" && console.error(message));
const preset = { worker: { connectionString: settings.database_url, logger, ...TUNINGS[settings.tuning] } };
const task = (topic) => [topic, ({ subscriber, number }) => handlers[topic](subscriber, number)];
let utils;

main({
  work: () => run({ preset, taskList: Object.fromEntries(Object.keys(settings.topics).map(task)), crontab: "" }),
  async prepare() {
    utils = await makeWorkerUtils({ preset });
    await utils.migrate();
  },
  emit: (topic, numbers) =>
    utils.addJobs(
      numbers.flatMap((number) =>
        Array.from({ length: settings.topics[topic] }, (_, subscriber) => ({
          identifier: topic,
          payload: { subscriber, number },
          priority: topic === "urgent" ? -1 : 0,
        })),
      ),
    ),
  stored: async () => (await pool.query("SELECT count(*) FROM graphile_worker.jobs")).rows[0].count / settings.topics.noop,
});
