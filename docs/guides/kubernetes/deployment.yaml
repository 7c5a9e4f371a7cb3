# A server that has the warm-up's kernels as an image volume, a remote for the rest, and metrics on port 9102.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: serve
spec:
  selector:
    matchLabels: {app: serve}
  template:
    metadata:
      labels: {app: serve}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9102"
        prometheus.io/path: /kcache.txt
    spec:
      imagePullSecrets:
        - name: registry-login
      containers:
        - name: serve
          image: registry.example/team/serve:v1
          command: [python, serve.py]
          env:
            - {name: KCACHE_RUNTIMES, value: all}
            - {name: TRITON_CACHE_AUTOTUNING, value: "1"}
            - {name: KCACHE_LAYERS, value: /kernels}
            - {name: KCACHE_DIR, value: /cache}
            - {name: KCACHE_MAX_SIZE, value: 8G}
            - {name: KCACHE_JOB, value: serve}
            - {name: KCACHE_REMOTE, value: "redis://cache.example?password_file=/redis/password"}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: kernels, mountPath: /kernels, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: redis, mountPath: /redis, readOnly: true}
        - name: metrics
          image: registry.example/team/serve:v1
          command:
            - sh
            - -c
            - |
              cd /metrics || exit
              while true; do
                kcache stats --prometheus > next && mv next kcache.txt
                sleep 15
              done &
              exec python -m http.server --bind "$POD_IP" 9102
          env:
            - {name: KCACHE_DIR, value: /cache}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: metrics, containerPort: 9102}
          volumeMounts:
            - {name: cache, mountPath: /cache, readOnly: true}
            - {name: metrics, mountPath: /metrics}
      volumes:
        - name: kernels
          image: {reference: "registry.example/team/kernels:v1"}
        - {name: cache, emptyDir: {sizeLimit: 10Gi}}
        - {name: metrics, emptyDir: {}}
        - {name: redis, secret: {secretName: redis}}
