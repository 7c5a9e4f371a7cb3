# Prometheus rules. The counters are a pod's own and start at 0, so any count is news.
groups:
  - name: kcache
    rules:
      - alert: KernelsAreCompiledOnEveryPod
        expr: kcache_runtime_unhooked_total > 0 or kcache_runtime_uncacheable_total > 0
        annotations:
          summary: "{{ $labels.runtime }} compiles what kcache cannot keep. Run 'kcache doctor' in the pod."
      - alert: KernelWasRefused
        expr: kcache_refused_total > 0
        annotations:
          summary: KCACHE_NO_COMPILE forbade a compile. Run the warm-up again.
      - alert: KernelCacheIsInTrouble
        expr: increase(kcache_errors_total[10m]) > 0
        annotations:
          summary: The remote or the directory has failed. The pod's log names the cause.
