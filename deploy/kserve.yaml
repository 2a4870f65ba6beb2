# A KServe runtime, and a service that uses it. KServe puts what storageUri names in /mnt/models.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: convserve
spec:
  protocolVersions: [v2]
  supportedModelFormats:
    - name: convserve
      autoSelect: true
  containers:
    - name: kserve-container
      image: convserve:0.1.0 # as you pushed it
      args: [serve, --device=cuda, --port=8080, --grace=10, --log-format=json, "{{.Name}}=/mnt/models"]
      ports:
        - containerPort: 8080
          protocol: TCP
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        timeoutSeconds: 5
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        initialDelaySeconds: 30
        timeoutSeconds: 5
      resources:
        requests: {cpu: "4", memory: 6Gi}
        limits: {cpu: "4", memory: 6Gi, nvidia.com/gpu: "1"}
      securityContext:
        runAsNonRoot: true
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: cache, mountPath: /cache}
  volumes:
    - {name: cache, emptyDir: {}}
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: birds
spec:
  predictor:
    minReplicas: 1 # a cold start compiles and tunes, which no request should wait for
    terminationGracePeriodSeconds: 43 # --grace + --timeout + 3
    model:
      runtime: convserve
      modelFormat: {name: convserve}
      protocolVersion: v2
      storageUri: pvc://models/birds
