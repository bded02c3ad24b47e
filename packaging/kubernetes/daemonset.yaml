# This DaemonSet runs leakline's daemon on each node. Before you apply it, create the daemon's credentials:
# leakline certs fleet --user 1000:1000 --user root
# kubectl create secret generic leakline --from-file fleet/daemon
# Prometheus needs the credentials in fleet/clients/root, as docs/remote.md shows.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: leakline
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: leakline}
  template:
    metadata:
      labels: {app.kubernetes.io/name: leakline}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9457", prometheus.io/scheme: https}
    spec:
      # The daemon traces processes in other pods, so it must see the node's PIDs.
      hostPID: true
      automountServiceAccountToken: false
      nodeSelector: {kubernetes.io/os: linux, kubernetes.io/arch: amd64}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: leaklined
          image: leakline:0.1.0
          args:
            - --listen=unix:/run/leakline/leaklined.sock
            - --listen=0.0.0.0:7457
            - --metrics=0.0.0.0:9457
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          ports:
            - {name: grpc, containerPort: 7457, hostPort: 7457}
            - {name: metrics, containerPort: 9457}
          # This is a TCP probe, because the kubelet's gRPC probe does not support TLS.
          readinessProbe:
            tcpSocket: {port: grpc}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 2Gi}
          volumeMounts:
            - {name: credentials, mountPath: /etc/leakline/daemon, readOnly: true}
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
            - {name: recordings, mountPath: /var/lib/leakline}
            - {name: socket, mountPath: /run/leakline}
      volumes:
        - name: credentials
          secret: {secretName: leakline, defaultMode: 256}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: recordings
          hostPath: {path: /var/lib/leakline, type: DirectoryOrCreate}
        - name: socket
          hostPath: {path: /run/leakline, type: DirectoryOrCreate}
