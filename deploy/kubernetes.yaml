# Two replicas with a GPU each, two routers, and Valkey as the remote tier. First make the Secret:
#   kubectl create secret generic radixkv --from-literal=RADIXKV_API_KEY=... \
#     --from-literal=RADIXKV_ADMIN_KEY=... --from-literal=VALKEY_PASSWORD=...
apiVersion: v1
kind: ConfigMap
metadata: {name: radixkv}
data:
  settings.yaml: |
    model: Qwen/Qwen3-8B
    host: 0.0.0.0
    port: 30000
    state: /data/state
    sglang:
      api-key: ${RADIXKV_API_KEY}
      admin-api-key: ${RADIXKV_ADMIN_KEY}
    kv-cache:
      tiers: [gpu, host-memory, nvme, remote]
      gpu: {size: 48GiB}  # fits an 80 GB GPU; raise it on a larger one
      host-memory: {size: 96GiB}
      nvme: {path: /data/kv, size: 900GiB}
      remote: {url: "valkey://radixkv-valkey:6379", password: "${VALKEY_PASSWORD}"}
      shutdown-timeout-s: 30
---
apiVersion: v1
kind: Service
metadata: {name: radixkv-replica}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # routers judge readiness themselves, and follow a replica while it drains
  selector: {app: radixkv-replica}
  ports: [{name: http, port: 30000}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: radixkv-replica}
spec:
  serviceName: radixkv-replica
  replicas: 2  # scale it at any time: the routers follow the Service's addresses
  minReadySeconds: 10  # in a rollout, time for a replica to be given the pins and named caches
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: radixkv-replica}
  template:
    metadata:
      labels: {app: radixkv-replica}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120  # 60 s to drain, then shutdown-timeout-s
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: replica
          image: radixkv:0.1.0
          env: [{name: HF_HOME, value: /data/models}]
          envFrom: [{secretRef: {name: radixkv}}]
          ports: [{name: http, containerPort: 30000}]
          resources:
            requests: {cpu: "8", memory: 144Gi}
            limits: {memory: 144Gi, nvidia.com/gpu: 1}
          readinessProbe:
            httpGet: {path: /ready, port: http}
          securityContext: {allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: settings, mountPath: /etc/radixkv}
            - {name: data, mountPath: /data}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: settings, configMap: {name: radixkv}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        storageClassName: local-nvme  # yours, on the node's own drive
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Ti}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: radixkv-replica}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: radixkv-replica}
---
apiVersion: v1
kind: Service
metadata: {name: radixkv}
spec:
  selector: {app: radixkv-router}
  ports: [{name: http, port: 80, targetPort: http}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: radixkv-router}
spec:
  replicas: 2
  selector:
    matchLabels: {app: radixkv-router}
  template:
    metadata:
      labels: {app: radixkv-router}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 75
      securityContext: {runAsNonRoot: true, runAsUser: 10001}
      containers:
        - name: router
          image: radixkv:0.1.0
          command: [radixkv, route]
          args:
            - --host=0.0.0.0
            - --dns=radixkv-replica:30000
          env:
            - name: RADIXKV_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: radixkv, key: RADIXKV_ADMIN_KEY}
          ports: [{name: http, containerPort: 30000}]
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 2Gi}
          readinessProbe:
            httpGet: {path: /health, port: http}
          lifecycle:
            preStop:  # until the Service has stopped sending to it
              exec: {command: [sleep, "5"]}
          securityContext: {allowPrivilegeEscalation: false}
---
apiVersion: v1
kind: Service
metadata: {name: radixkv-valkey}
spec:
  selector: {app: radixkv-valkey}
  ports: [{name: valkey, port: 6379}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: radixkv-valkey}
spec:
  selector:
    matchLabels: {app: radixkv-valkey}
  template:
    metadata:
      labels: {app: radixkv-valkey}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 999}
      containers:
        - name: valkey
          image: valkey/valkey:9.0
          args: [--save, "", --maxmemory, 56gb, --maxmemory-policy, allkeys-lru, --requirepass, $(VALKEY_PASSWORD)]
          env:
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: radixkv, key: VALKEY_PASSWORD}
          ports: [{name: valkey, containerPort: 6379}]
          resources:
            requests: {cpu: "4", memory: 64Gi}
            limits: {memory: 64Gi}
          readinessProbe:
            tcpSocket: {port: valkey}
          securityContext: {allowPrivilegeEscalation: false}
