# Alert rules for fleetwatch. They expect its scrape job to be named "fleetwatch".
# Every replica reports every fleet, so each fleet's rule takes one figure from among them.
# Evictions and repairs are routine, and alert only when they do not end.
groups:
  - name: fleetwatch
    rules:
      - alert: FleetwatchDown
        expr: absent(up{job="fleetwatch"} == 1)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No fleetwatch answers, so nothing is being repaired. Read its service's log.

      - alert: FleetwatchStuck
        expr: fleetwatch_healthy == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "fleetwatch on {{ $labels.instance }} is stuck or failing. Its /healthz says why."

      - alert: FleetwatchStoreDown
        expr: fleetwatch_store_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "fleetwatch on {{ $labels.instance }} cannot use its store, so it cannot act."

      - alert: FleetwatchLagging
        expr: histogram_quantile(0.9, rate(fleetwatch_event_loop_lag_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "fleetwatch on {{ $labels.instance }} runs late. Give it more CPU, or a longer interval."

      - alert: FleetwatchFleetStale
        expr: min by (fleet) (fleetwatch_fleet_stale) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Fleet {{ $labels.fleet }} is not being listed, so it is not being repaired."

      - alert: FleetwatchStartOwed
        expr: max by (fleet) (fleetwatch_machines_owed_start - fleetwatch_machines_resting) > 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "Fleet {{ $labels.fleet }} has machines that fleetwatch stopped and has not started."

      - alert: FleetwatchMachinesParked
        expr: max by (fleet) (fleetwatch_machines_parked) > 0
        labels: {severity: warning}
        annotations:
          summary: "Fleet {{ $labels.fleet }} has machines that repairs did not fix."

      - alert: FleetwatchMachinesFaulty
        expr: max by (fleet) (fleetwatch_machines{state=~"move|reboot|unknown"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Fleet {{ $labels.fleet }} has machines that are faulty or unknown, and not under repair."

      - alert: FleetwatchMachinesNeedAttention
        expr: max by (fleet) (fleetwatch_machines_needs_attention) > 0
        for: 2h
        labels: {severity: info}
        annotations:
          summary: "Fleet {{ $labels.fleet }} has had machines that need attention for two hours."

      - alert: FleetwatchFleetNeedsAttention
        expr: >-
          max by (fleet) (fleetwatch_fleet_needs_attention) == 1
          unless min by (fleet) (fleetwatch_fleet_stale) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Fleet {{ $labels.fleet }} has a problem as a whole. See `fleetwatch status`."

      - alert: FleetwatchActionsFailing
        expr: max by (fleet, action) (increase(fleetwatch_actions_total{result="failed"}[1h])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "The cloud keeps failing the {{ $labels.action }} calls of fleet {{ $labels.fleet }}."

      - alert: FleetwatchJobNeedsAttention
        expr: max by (fleet, name) (fleetwatch_job_needs_attention) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.name }} has failed, or cannot go on."
