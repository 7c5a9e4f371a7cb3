# Compiles what the server needs, in the server's own image and on its GPU, and pushes the kernels as an image.
apiVersion: batch/v1
kind: Job
metadata:
  name: warm-up
spec:
  backoffLimit: 2
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: warm-up
          image: registry.example/team/serve:v1
          command:
            - sh
            - -ec
            - |
              kcache exec -- python serve.py --warm-up
              kcache export oci://registry.example/team/kernels:v1
          env:
            - {name: KCACHE_DIR, value: /cache}
            - {name: TRITON_CACHE_AUTOTUNING, value: "1"}
            - {name: DOCKER_CONFIG, value: /login}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: login, mountPath: /login, readOnly: true}
      volumes:
        - {name: cache, emptyDir: {}}
        - name: login
          # Made by: kubectl create secret docker-registry registry-login ...
          secret:
            secretName: registry-login
            items: [{key: .dockerconfigjson, path: config.json}]
