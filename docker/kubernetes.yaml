apiVersion: apps/v1
kind: Deployment
metadata:
  name: octavo
spec:
  replicas: 2
  progressDeadlineSeconds: 2100 # longer than the startup probe
  selector:
    matchLabels: { app: octavo }
  template:
    metadata:
      labels: { app: octavo }
    spec:
      enableServiceLinks: false # or the Service below would set OCTAVO_PORT
      terminationGracePeriodSeconds: 50 # the pause before the stop, the drain, and time to exit
      securityContext: { runAsNonRoot: true, fsGroup: 10001, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: octavo
          image: registry.example.com/octavo:cpu # build docker/Dockerfile, and push it to your own
          env:
            - { name: OCTAVO_SHUTDOWN_TIMEOUT, value: "30" }
            - { name: OCTAVO_LOG_FORMAT, value: json }
            - { name: OCTAVO_PUBLIC_METRICS, value: "true" } # for scrapers that have no key
          envFrom:
            - secretRef: { name: octavo } # OCTAVO_API_KEY, and HF_TOKEN if the model needs it
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            limits: { cpu: "2", memory: 4Gi } # the threads and the cache's budget follow these
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          startupProbe: # 30 minutes, for the download
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 360
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe: # not /health, which is 503 while a worker is replaced and its streams wait
            httpGet: { path: /health/live, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # a draining server refuses new requests, so the Service has to drop it first
              exec: { command: [sleep, "5"] }
          volumeMounts:
            - { name: models, mountPath: /models }
      volumes:
        - { name: models, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: octavo
spec:
  selector: { app: octavo }
  ports:
    - { name: http, port: 8000, targetPort: http }
