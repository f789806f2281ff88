# Runs `svctrace watch` on every node. Apply rbac.yaml first, and set the image.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: svctrace-watch
  namespace: svctrace
---
# What --events needs. Without that option, leave this and its binding out.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: svctrace-events
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: svctrace-watch-events
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: svctrace-events}
subjects:
  - {kind: ServiceAccount, name: svctrace-watch, namespace: svctrace}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: svctrace-watch-read
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: svctrace-read}
subjects:
  - {kind: ServiceAccount, name: svctrace-watch, namespace: svctrace}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: svctrace-watch
  namespace: svctrace
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: svctrace-watch
  template:
    metadata:
      labels:
        app.kubernetes.io/name: svctrace-watch
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9753"
    spec:
      hostNetwork: true
      hostPID: true
      serviceAccountName: svctrace-watch
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: svctrace
          image: localhost/svctrace:0.1.0
          args:
            - watch
            - --dir=/var/lib/svctrace
            - --max-size=100M
            - --metrics=[$(NODE_IP)]:9753
            - --events
          env:
            - name: NODE_IP
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
          ports:
            - {name: metrics, containerPort: 9753}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [SYS_ADMIN, NET_ADMIN, NET_RAW, SYS_PTRACE, SYSLOG]
            # The default profiles forbid reading other containers' /proc.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {cpu: "1", memory: 256Mi}
          volumeMounts:
            - {name: incidents, mountPath: /var/lib/svctrace}
      volumes:
        - name: incidents
          hostPath: {path: /var/lib/svctrace, type: DirectoryOrCreate}
