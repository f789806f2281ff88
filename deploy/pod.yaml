# Traces one node for an hour. Apply rbac.yaml first, set nodeName and image, and read the results
# with `kubectl logs -f -n svctrace svctrace`.
apiVersion: v1
kind: Pod
metadata:
  name: svctrace
  namespace: svctrace
  labels:
    app.kubernetes.io/name: svctrace
spec:
  nodeName: NODE
  hostNetwork: true
  hostPID: true
  serviceAccountName: svctrace
  restartPolicy: Never
  tolerations:
    - operator: Exists
  containers:
    - name: svctrace
      image: localhost/svctrace:0.1.0
      args: [trace, --failed, --duration, 1h]
      securityContext:
        privileged: true
      resources:
        requests:
          memory: "0"
        limits:
          memory: 512Mi
