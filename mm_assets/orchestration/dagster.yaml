telemetry:
  enabled: false

# One encoding step at a time in the `gpu` pool. A step uses every GPU that its compute resource has.
concurrency:
  pools:
    default_limit: 1
  runs:
    max_concurrent_runs: 3

# Otherwise each run waits up to five seconds before it starts.
run_queue:
  dequeue_interval_seconds: 1

# Without this, a killed run keeps its slot in the pool.
run_monitoring:
  enabled: true
  poll_interval_seconds: 30
  free_slots_after_run_end_seconds: 30

retention:
  sensor:
    purge_after_days:
      skipped: 2
