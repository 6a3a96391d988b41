# Alert rules for Prometheus. docs/operators/reference/metrics.md says what to do about each.
# They expect the masters of one cluster to be scraped under the job name "allot".
groups:
  - name: allot-master
    rules:
      - alert: AllotNoLeader
        expr: absent(allot_leading{job="allot"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No master leads. Tasks run on, and nothing new starts.

      - alert: AllotCoreOverloaded
        expr: allot_core_stuck == 1 or rate(allot_allocation_seconds_sum[5m]) > 0.5
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The core on {{ $labels.instance }} is stuck, or spends half its time allocating.

      - alert: AllotArchiveBehind
        expr: allot_archive_pending_bytes > 32 * 1024 * 1024
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The archive of {{ $labels.instance }} is behind, and may lose history and usage."

      - alert: AllotStorageStuck
        expr: >
          allot_queue_length{queue="uncommitted"} > 0
          and ignoring (queue) increase(allot_commit_seconds_count[2m]) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The disk of {{ $labels.instance }} completes no commit, so nothing starts.

      - alert: AllotStorageSlow
        expr: histogram_quantile(0.99, rate(allot_commit_seconds_bucket[10m])) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Commits on {{ $labels.instance }} are slow, and so is every launch.

  - name: allot-scheduling
    rules:
      - alert: AllotLongWait
        expr: allot_oldest_wait_seconds > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A task of role {{ $labels.role }} has waited for over an hour.

      - alert: AllotBelowFairShare
        expr: allot_fair_share_gap > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Role {{ $labels.role }} has tasks waiting, and is well below its fair share.

      - alert: AllotIdleWhileWanted
        expr: >
          allot_idle_while_wanted{resource="cpus"}
          / sum without (state) (allot_capacity{state!="closed"}) > 0.25
          unless ignoring (resource)
          max without (resource) (allot_utilisation) > 0.75
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A quarter of the cpus is idle while tasks wait, and no resource is scarce.

      - alert: AllotOffersHoarded
        expr: >
          rate(allot_offer_hold_seconds_sum[10m])
          / rate(allot_offer_hold_seconds_count[10m]) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Framework {{ $labels.framework }} takes seconds to answer an offer.

      - alert: AllotWorkLost
        expr: >
          sum without (reason) (rate(allot_lost_work_cpu_seconds_total{reason!="drained"}[1h]))
          > 0.1 * sum without (resource, state) (allot_capacity{resource="cpus"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Revocation wastes over a tenth of the cluster's cpu time.

  - name: allot-agents
    rules:
      - alert: AllotAgentsUnavailable
        expr: allot_agents{state=~"set_aside|unreachable"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Agents that are {{ $labels.state }}: {{ $value }}."

      - alert: AllotTasksLost
        expr: increase(allot_tasks_ended_total{outcome="lost"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Tasks were lost with their agent.

  - name: allot-jobs
    rules:
      - alert: AllotScheduledRunFailed
        expr: max without (instance) (allot_job_last_run_failed{scheduled="true"}) == 1
        labels: {severity: warning}
        annotations:
          summary: The latest run of {{ $labels.name }} has failed.

      - alert: AllotScheduledRunMissed
        expr: time() - max without (instance) (allot_job_last_missed_timestamp_seconds) < 3600
        labels: {severity: warning}
        annotations:
          summary: A scheduled run of {{ $labels.name }} did not start.

      - alert: AllotNotificationFailed
        expr: max without (instance) (allot_job_notification_failed) == 1
        labels: {severity: warning}
        annotations:
          summary: A notification of {{ $labels.name }} could not be delivered.
