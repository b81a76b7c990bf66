# Replicas that each span several pods, with a stage in each. It needs the LeaderWorkerSet
# controller. See docs/operations.md.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: splitserve-hosts # also that of the headless Service which the controller makes
spec:
  replicas: 2
  startupPolicy: LeaderCreated # a leader is not ready until its workers have joined
  leaderWorkerTemplate:
    size: 2 # the leader included; --pp and --nnodes follow it
    restartPolicy: None # a lost worker is only a pause, so its leader must stay
    leaderTemplate:
      spec:
        enableServiceLinks: false # they would set SPLITSERVE_* variables
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: 40 # more than preStop and --drain-timeout together
        securityContext:
          runAsNonRoot: true
          fsGroup: 10001
          seccompProfile: {type: RuntimeDefault}
        volumes:
          - name: models
            emptyDir: {}
          - name: region # counts towards the leader's memory limit
            emptyDir: {medium: Memory}
        containers:
          - name: leader
            image: splitserve:0.1.0
            args:
              - serve
              - --pp=$(LWS_GROUP_SIZE)
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=0
              - --master-addr=$(POD_IP)
            env:
              - name: POD_IP # it listens there, perhaps before its name resolves
                valueFrom: {fieldRef: {fieldPath: status.podIP}}
            envFrom:
              - configMapRef: {name: splitserve, optional: true}
              - secretRef: {name: splitserve, optional: true}
            ports:
              - {name: http, containerPort: 8000}
              - {name: grpc, containerPort: 50051}
            resources:
              requests: {cpu: "4", memory: 8Gi}
              limits: {cpu: "4", memory: 8Gi} # the threads follow the CPU limit
            securityContext:
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: models, mountPath: /var/cache/splitserve}
              - {name: region, mountPath: /dev/shm}
            startupProbe: # up to 30 minutes, for every pod's download
              httpGet: {path: /ready, port: 8000}
              periodSeconds: 2
              failureThreshold: 900
            livenessProbe: # passes while a worker is missing
              httpGet: {path: /health, port: 8000}
              timeoutSeconds: 10
              failureThreshold: 6
            readinessProbe:
              httpGet: {path: /ready, port: 8000}
              periodSeconds: 2
              timeoutSeconds: 5
            lifecycle:
              preStop: # until no new work is sent here
                sleep: {seconds: 10}
    workerTemplate: # serves no requests, so it has no probes
      spec:
        enableServiceLinks: false # they would set SPLITSERVE_* variables
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: 40 # more than preStop and --drain-timeout together
        securityContext:
          runAsNonRoot: true
          fsGroup: 10001
          seccompProfile: {type: RuntimeDefault}
        volumes:
          - name: models
            emptyDir: {}
          - name: shm # for NCCL, between a pod's GPUs
            emptyDir: {medium: Memory}
        containers:
          - name: worker
            image: splitserve:0.1.0
            args:
              - serve
              - --pp=$(LWS_GROUP_SIZE)
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
            envFrom:
              - configMapRef: {name: splitserve, optional: true}
              - secretRef: {name: splitserve, optional: true}
            resources:
              requests: {cpu: "2", memory: 6Gi}
              limits: {cpu: "2", memory: 6Gi} # the threads follow the CPU limit
            securityContext:
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: models, mountPath: /var/cache/splitserve}
              - {name: shm, mountPath: /dev/shm}
            lifecycle:
              preStop: # as the leader's, so that if both are deleted it serves the whole drain
                sleep: {seconds: 10}
---
apiVersion: v1
kind: Service
metadata:
  name: splitserve
spec:
  selector:
    leaderworkerset.sigs.k8s.io/name: splitserve-hosts
    leaderworkerset.sigs.k8s.io/worker-index: "0" # the leaders
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 50051, appProtocol: kubernetes.io/h2c}
---
# gloo, NCCL and torch's store listen on any free port, with no key: only the set may reach those.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: splitserve-hosts
spec:
  podSelector:
    matchLabels: {leaderworkerset.sigs.k8s.io/name: splitserve-hosts}
  ingress:
    - from:
        - podSelector:
            matchLabels: {leaderworkerset.sigs.k8s.io/name: splitserve-hosts}
---
# Anyone may reach the serving ports, but only on leaders: on a worker, 50051 is a free port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: splitserve-leaders
spec:
  podSelector:
    matchLabels:
      leaderworkerset.sigs.k8s.io/name: splitserve-hosts
      leaderworkerset.sigs.k8s.io/worker-index: "0"
  ingress:
    - ports: [{port: 8000}, {port: 50051}]
