apiVersion: v1
kind: Namespace
metadata:
  name: gangrun
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gangrun-server
  namespace: gangrun
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gangrun-server
  namespace: gangrun
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi # code, logs and, unless jobs name another store, checkpoints
---
apiVersion: v1
kind: Service
metadata:
  name: server
  namespace: gangrun
spec:
  selector:
    app.kubernetes.io/name: gangrun-server
  ports:
    - name: https
      port: 7411
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: server
  namespace: gangrun
spec:
  replicas: 1
  strategy:
    type: Recreate # a data folder takes one server
  selector:
    matchLabels:
      app.kubernetes.io/name: gangrun-server
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gangrun-server
    spec:
      serviceAccountName: gangrun-server
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: server
          image: gangrun
          command: [/opt/gangrun/bin/gang, server]
          args:
            - --data=/data/server
            - --listen=0.0.0.0:7411
            - --advertise=https://server.gangrun.svc:7411 # a pod's own address would not survive a restart
          ports:
            - containerPort: 7411
          readinessProbe:
            httpGet: { path: /readyz, port: 7411, scheme: HTTPS }
            periodSeconds: 5
          resources:
            requests: { cpu: 250m, memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: gangrun-server
        - name: tmp
          emptyDir: {}
