# A namespace in which tracer pods may be privileged.
apiVersion: v1
kind: Namespace
metadata:
  name: svctrace
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
# Names, and the findings that need the API.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: svctrace-read
rules:
  - apiGroups: [""]
    resources: [nodes, pods, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
# What `svctrace cluster` needs besides. It is bound to nobody here, because whoever may make a
# privileged pod is root on every node.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: svctrace-launch
  namespace: svctrace
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, delete]
  # A WebSocket opens with GET, and newer API servers ask for both verbs.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
---
# For pod.yaml.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: svctrace
  namespace: svctrace
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: svctrace-read
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: svctrace-read
subjects:
  - kind: ServiceAccount
    name: svctrace
    namespace: svctrace
