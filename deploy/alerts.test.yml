# For `promtool test rules`. Each rule meets a cluster on which it fires, and one on which it must not.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: the leader goes
    interval: 1m
    input_series:
      - {series: 'allot_leading{job="allot",instance="a"}', values: 1x10 0x30}
      - {series: 'allot_leading{job="allot",instance="b"}', values: 0x40}
    alert_rule_test:
      - alertname: AllotNoLeader
        eval_time: 10m
        exp_alerts: []
      - alertname: AllotNoLeader
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No master leads. Tasks run on, and nothing new starts."

  - name: a core is stuck or busy
    interval: 1m
    input_series:
      - {series: 'allot_core_stuck{instance="a"}', values: 1x40}
      - {series: 'allot_core_stuck{instance="b"}', values: 0x40}
      - {series: 'allot_allocation_seconds_sum{instance="b"}', values: 0+40x40}
      - {series: 'allot_allocation_seconds_sum{instance="c"}', values: 0+20x40}
    alert_rule_test:
      - alertname: AllotCoreOverloaded
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: "The core on a is stuck, or spends half its time allocating."
          - exp_labels: {severity: critical, instance: b}
            exp_annotations:
              summary: "The core on b is stuck, or spends half its time allocating."

  - name: a disk that is stuck, one that is busy and one that is idle
    interval: 1m
    input_series:
      - {series: 'allot_queue_length{instance="a",queue="uncommitted"}', values: 5x40}
      - {series: 'allot_commit_seconds_count{instance="a"}', values: 9x40}
      - {series: 'allot_queue_length{instance="b",queue="uncommitted"}', values: 5x40}
      - {series: 'allot_commit_seconds_count{instance="b"}', values: 0+9x40}
      - {series: 'allot_queue_length{instance="c",queue="uncommitted"}', values: 0x40}
      - {series: 'allot_commit_seconds_count{instance="c"}', values: 9x40}
    alert_rule_test:
      - alertname: AllotStorageStuck
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, queue: uncommitted}
            exp_annotations:
              summary: "The disk of a completes no commit, so nothing starts."

  - name: an archive falls behind
    interval: 1m
    input_series:
      - {series: 'allot_archive_pending_bytes{instance="a"}', values: 0+2000000x40}
      - {series: 'allot_archive_pending_bytes{instance="b"}', values: 2000000x40}
    alert_rule_test:
      - alertname: AllotArchiveBehind
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "The archive of a is behind, and may lose history and usage."

  - name: a disk is slow
    interval: 1m
    input_series:
      - {series: 'allot_commit_seconds_bucket{instance="a",le="0.25"}', values: 0+90x40}
      - {series: 'allot_commit_seconds_bucket{instance="a",le="1.0"}', values: 0+100x40}
      - {series: 'allot_commit_seconds_bucket{instance="a",le="+Inf"}', values: 0+100x40}
      - {series: 'allot_commit_seconds_bucket{instance="b",le="0.25"}', values: 0+100x40}
      - {series: 'allot_commit_seconds_bucket{instance="b",le="1.0"}', values: 0+100x40}
      - {series: 'allot_commit_seconds_bucket{instance="b",le="+Inf"}', values: 0+100x40}
    alert_rule_test:
      - alertname: AllotStorageSlow
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "Commits on a are slow, and so is every launch."

  - name: a role starves
    interval: 1m
    input_series:
      - {series: 'allot_oldest_wait_seconds{role="a"}', values: 3000+60x40}
      - {series: 'allot_oldest_wait_seconds{role="b"}', values: 0+60x40}
      - {series: 'allot_fair_share_gap{role="a"}', values: 0.3x40}
      - {series: 'allot_fair_share_gap{role="b"}', values: 0.05x40}
    alert_rule_test:
      - alertname: AllotLongWait
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, role: a}
            exp_annotations:
              summary: "A task of role a has waited for over an hour."
      - alertname: AllotBelowFairShare
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, role: a}
            exp_annotations:
              summary: "Role a has tasks waiting, and is well below its fair share."

  - name: cpus are idle for little demand, then for want of memory, then for no such reason
    interval: 1m
    input_series:
      - {series: 'allot_capacity{resource="cpus",state="used"}', values: 50x90}
      - {series: 'allot_capacity{resource="cpus",state="free"}', values: 50x90}
      - {series: 'allot_idle_while_wanted{resource="cpus"}', values: 10x30 50x60}
      - {series: 'allot_utilisation{resource="cpus"}', values: 0.5x90}
      - {series: 'allot_utilisation{resource="mem"}', values: 0.5x30 0.9x30 0.5x30}
    alert_rule_test:
      - alertname: AllotIdleWhileWanted
        eval_time: 30m
        exp_alerts: []
      - alertname: AllotIdleWhileWanted
        eval_time: 60m
        exp_alerts: []
      - alertname: AllotIdleWhileWanted
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: warning, resource: cpus}
            exp_annotations:
              summary: "A quarter of the cpus is idle while tasks wait, and no resource is scarce."

  - name: a framework sits on its offers
    interval: 1m
    input_series:
      - {series: 'allot_offer_hold_seconds_sum{framework="a"}', values: 0+60x40}
      - {series: 'allot_offer_hold_seconds_count{framework="a"}', values: 0+2x40}
      - {series: 'allot_offer_hold_seconds_sum{framework="b"}', values: 0+60x40}
      - {series: 'allot_offer_hold_seconds_count{framework="b"}', values: 0+600x40}
    alert_rule_test:
      - alertname: AllotOffersHoarded
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, framework: a}
            exp_annotations:
              summary: "Framework a takes seconds to answer an offer."

  - name: a drain is no waste, and revocation is
    interval: 1m
    input_series:
      - {series: 'allot_capacity{resource="cpus",state="used"}', values: 50x90}
      - {series: 'allot_capacity{resource="cpus",state="free"}', values: 50x90}
      - {series: 'allot_lost_work_cpu_seconds_total{reason="drained"}', values: 0+6000x90}
      - {series: 'allot_lost_work_cpu_seconds_total{reason="fair_share"}', values: 0x40 0+3000x50}
    alert_rule_test:
      - alertname: AllotWorkLost
        eval_time: 40m
        exp_alerts: []
      - alertname: AllotWorkLost
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Revocation wastes over a tenth of the cluster's cpu time."

  - name: agents go, and their tasks with them
    interval: 1m
    input_series:
      - {series: 'allot_agents{state="unreachable"}', values: 2x40}
      - {series: 'allot_agents{state="cordoned"}', values: 3x40}
      - {series: 'allot_agents{state="set_aside"}', values: 0x40}
      - {series: 'allot_tasks_ended_total{outcome="lost"}', values: 0x30 4x10}
      - {series: 'allot_tasks_ended_total{outcome="failed"}', values: 0+1x40}
    alert_rule_test:
      - alertname: AllotAgentsUnavailable
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, state: unreachable}
            exp_annotations:
              summary: "Agents that are unreachable: 2."
      - alertname: AllotTasksLost
        eval_time: 30m
        exp_alerts: []
      - alertname: AllotTasksLost
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, outcome: lost}
            exp_annotations:
              summary: "Tasks were lost with their agent."

  - name: a nightly fails, its webhook is down, and its next run is missed
    interval: 1m
    input_series:
      - series: 'allot_job_last_run_failed{instance="m1",owner="ml",name="nightly",scheduled="true"}'
        values: 0x10 1x90
      - series: 'allot_job_last_run_failed{instance="m1",owner="ml",name="sweep",scheduled="false"}'
        values: 1x100
      - series: 'allot_job_notification_failed{instance="m1",owner="ml",name="nightly",scheduled="true"}'
        values: 0x15 1x85
      - series: 'allot_job_last_missed_timestamp_seconds{instance="m1",owner="ml",name="nightly",scheduled="true"}'
        values: _x20 1200x80
    alert_rule_test:
      - {alertname: AllotScheduledRunFailed, eval_time: 5m, exp_alerts: []}
      - alertname: AllotScheduledRunFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, owner: ml, name: nightly, scheduled: "true"}
            exp_annotations:
              summary: "The latest run of nightly has failed."
      - {alertname: AllotNotificationFailed, eval_time: 12m, exp_alerts: []}
      - alertname: AllotNotificationFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, owner: ml, name: nightly, scheduled: "true"}
            exp_annotations:
              summary: "A notification of nightly could not be delivered."
      - alertname: AllotScheduledRunMissed
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, owner: ml, name: nightly, scheduled: "true"}
            exp_annotations:
              summary: "A scheduled run of nightly did not start."
      - {alertname: AllotScheduledRunMissed, eval_time: 90m, exp_alerts: []}
