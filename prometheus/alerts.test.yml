# promtool test rules alerts.test.yml
# Each alert is tried once when it must be quiet, and once when it must fire.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: one replica is enough
    interval: 1m
    input_series:
      - series: up{job="fleetwatch",instance="a"}
        values: 0x30
      - series: up{job="fleetwatch",instance="b"}
        values: 1x10 0x20
    alert_rule_test:
      - {alertname: FleetwatchDown, eval_time: 10m, exp_alerts: []}
      - alertname: FleetwatchDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No fleetwatch answers, so nothing is being repaired. Read its service's log.

  - name: a stuck loop
    interval: 1m
    input_series:
      - series: fleetwatch_healthy{instance="a"}
        values: 1 0 1 1 0x10
    alert_rule_test:
      - {alertname: FleetwatchStuck, eval_time: 3m, exp_alerts: []}
      - alertname: FleetwatchStuck
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: fleetwatch on a is stuck or failing. Its /healthz says why.

  - name: a database that is away for more than a moment
    interval: 1m
    input_series:
      - series: fleetwatch_store_up{instance="a"}
        values: 1 0 1 1 0x10
    alert_rule_test:
      - {alertname: FleetwatchStoreDown, eval_time: 3m, exp_alerts: []}
      - alertname: FleetwatchStoreDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: fleetwatch on a cannot use its store, so it cannot act.

  - name: a loop that is late again and again
    interval: 1m
    input_series:
      - series: fleetwatch_event_loop_lag_seconds_bucket{instance="a",le="1.0"}
        values: 0+240x20 4800x20
      - series: fleetwatch_event_loop_lag_seconds_bucket{instance="a",le="2.5"}
        values: 0+240x20 4830+30x20
      - series: fleetwatch_event_loop_lag_seconds_bucket{instance="a",le="+Inf"}
        values: 0+240x20 4830+30x20
    alert_rule_test:
      - {alertname: FleetwatchLagging, eval_time: 20m, exp_alerts: []}
      - alertname: FleetwatchLagging
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: fleetwatch on a runs late. Give it more CPU, or a longer interval.

  - name: a stale fleet is one alert, from any number of replicas
    interval: 1m
    input_series:
      - series: fleetwatch_fleet_stale{fleet="tiles",instance="a"}
        values: 0x5 1x20
      - series: fleetwatch_fleet_stale{fleet="tiles",instance="b"}
        values: 0x5 1x20
    alert_rule_test:
      - {alertname: FleetwatchFleetStale, eval_time: 8m, exp_alerts: []}
      - alertname: FleetwatchFleetStale
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: tiles}
            exp_annotations:
              summary: Fleet tiles is not being listed, so it is not being repaired.

  - name: a parked machine's rest is no overdue start
    interval: 1m
    input_series:
      - series: fleetwatch_machines_owed_start{fleet="tiles",instance="a"}
        values: 1x60 2x60
      - series: fleetwatch_machines_owed_start{fleet="tiles",instance="b"}
        values: 1x60 2x60
      - series: fleetwatch_machines_resting{fleet="tiles",instance="a"}
        values: 1x121
      - series: fleetwatch_machines_resting{fleet="tiles",instance="b"}
        values: 1x121
    alert_rule_test:
      - {alertname: FleetwatchStartOwed, eval_time: 60m, exp_alerts: []}
      - alertname: FleetwatchStartOwed
        eval_time: 95m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: tiles}
            exp_annotations:
              summary: Fleet tiles has machines that fleetwatch stopped and has not started.

  - name: a parked machine
    interval: 1m
    input_series:
      - series: fleetwatch_machines_parked{fleet="tiles",instance="a"}
        values: 0x5 1x5
      - series: fleetwatch_machines_parked{fleet="tiles",instance="b"}
        values: 0x5 1x5
    alert_rule_test:
      - {alertname: FleetwatchMachinesParked, eval_time: 5m, exp_alerts: []}
      - alertname: FleetwatchMachinesParked
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: tiles}
            exp_annotations:
              summary: Fleet tiles has machines that repairs did not fix.

  - name: a fault that a repair takes up is routine
    interval: 1m
    input_series:
      - series: fleetwatch_machines{fleet="tiles",state="move"}
        values: 1x5 0x40 1x40
      - series: fleetwatch_machines{fleet="tiles",state="evicted"}
        values: 9x90
    alert_rule_test:
      - {alertname: FleetwatchMachinesFaulty, eval_time: 45m, exp_alerts: []}
      - alertname: FleetwatchMachinesFaulty
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: tiles}
            exp_annotations:
              summary: Fleet tiles has machines that are faulty or unknown, and not under repair.

  - name: a long wait for capacity
    interval: 1m
    input_series:
      - series: fleetwatch_machines_needs_attention{fleet="tiles",instance="a"}
        values: 3x130
      - series: fleetwatch_machines_needs_attention{fleet="tiles",instance="b"}
        values: 3x130
    alert_rule_test:
      - {alertname: FleetwatchMachinesNeedAttention, eval_time: 110m, exp_alerts: []}
      - alertname: FleetwatchMachinesNeedAttention
        eval_time: 125m
        exp_alerts:
          - exp_labels: {severity: info, fleet: tiles}
            exp_annotations:
              summary: Fleet tiles has had machines that need attention for two hours.

  - name: a stale fleet is not reported twice
    interval: 1m
    input_series:
      - series: fleetwatch_fleet_needs_attention{fleet="tiles",instance="a"}
        values: 1x60
      - series: fleetwatch_fleet_needs_attention{fleet="tiles",instance="b"}
        values: 1x60
      - series: fleetwatch_fleet_stale{fleet="tiles",instance="a"}
        values: 1x30 0x30
      - series: fleetwatch_fleet_stale{fleet="tiles",instance="b"}
        values: 1x30 0x30
    alert_rule_test:
      - {alertname: FleetwatchFleetNeedsAttention, eval_time: 25m, exp_alerts: []}
      - alertname: FleetwatchFleetNeedsAttention
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: tiles}
            exp_annotations:
              summary: Fleet tiles has a problem as a whole. See `fleetwatch status`.

  - name: failures add up across a restart, and a lack of capacity is none
    interval: 1m
    input_series:
      - series: fleetwatch_actions_total{fleet="tiles",action="stop",result="failed"}
        values: 0x10 2x20 0x5 1x20
      - series: fleetwatch_actions_total{fleet="tiles",action="start",result="no_capacity"}
        values: 0+1x60
    alert_rule_test:
      - {alertname: FleetwatchActionsFailing, eval_time: 35m, exp_alerts: []}
      - alertname: FleetwatchActionsFailing
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: tiles, action: stop}
            exp_annotations:
              summary: The cloud keeps failing the stop calls of fleet tiles.

  - name: a job that has failed
    interval: 1m
    input_series:
      - series: fleetwatch_job_needs_attention{fleet="tiles",name="llm",instance="a"}
        values: 0x5 1x20
      - series: fleetwatch_job_needs_attention{fleet="tiles",name="llm",instance="b"}
        values: 0x5 1x20
    alert_rule_test:
      - {alertname: FleetwatchJobNeedsAttention, eval_time: 8m, exp_alerts: []}
      - alertname: FleetwatchJobNeedsAttention
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: tiles, name: llm}
            exp_annotations:
              summary: Job llm has failed, or cannot go on.
