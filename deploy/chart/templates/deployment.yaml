{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- $tolerations := .Values.tolerations | default list }}
{{- if .Values.gpu.enabled }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource 1)) }}
{{- $tolerations = append $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
{{- $timeout := .Values.options.timeout }}
{{- $sources := false }}
{{- range .Values.models }}
{{- $model := ternary . (dict "source" .) (kindIs "map" .) }}
{{- $timeout = maxf $timeout ($model.timeout | default 0) }}
{{- $sources = or $sources $model.source }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "convserve.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      {{- toYaml .Values.rollingUpdate | nindent 6 }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  selector:
    matchLabels:
      {{- include "convserve.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "convserve.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        # The server reads its file once, so a change must replace the pods.
        checksum/config: {{ include "convserve.config" . | sha256sum }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      # A Service named convserve would set CONVSERVE_PORT=tcp://…, among the server's own variables.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ addf .Values.options.grace $timeout 3 | ceil | int }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- range $field, $value := pick .Values "runtimeClassName" "priorityClassName" "nodeSelector" "affinity" }}
      {{- with $value }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      tolerations:
        {{- toYaml $tolerations | nindent 8 }}
      topologySpreadConstraints:
        {{- range .Values.spreadOver }}
        - topologyKey: {{ quote . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "convserve.selector" $ | nindent 14 }}
        {{- end }}
      containers:
        - name: convserve
          {{- $repository := required "set image.repository to where you pushed the image" .Values.image.repository }}
          image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- include "convserve.args" . | nindent 12 }}
          env:
            {{- range $variable, $source := dict "CONVSERVE_API_KEY" .Values.apiKey "HF_TOKEN" .Values.hubToken }}
            {{- if $source.secret }}
            - name: {{ $variable }}
              valueFrom:
                secretKeyRef: {{ include "convserve.secretKey" $source }}
            {{- end }}
            {{- end }}
            {{- range $variable, $configured := dict "CONVSERVE_HOST" .Values.options.host "CONVSERVE_MODELS" $sources }}
            {{- if $configured }}
            # The image's own value would win over the file.
            - name: {{ $variable }}
              value: ""
            {{- end }}
            {{- end }}
            {{- if not .Values.gpu.enabled }}
            # The image says "all", which on a GPU node could hand this pod the GPUs of others.
            - name: NVIDIA_VISIBLE_DEVICES
              value: void
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: 8000
            {{- with get .Values.options "grpc-port" }}
            - name: grpc
              containerPort: {{ int . }}
            {{- end }}
          # The server is live from its first second, so waiting for ready is what catches a stuck download.
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ divf .Values.startupSeconds 5 | ceil | int }}
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          # `kubectl describe` then shows the line that says why the server could not start.
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml $resources | nindent 12 }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: cache
              mountPath: /cache
            - name: convserve-config
              mountPath: /etc/convserve
              readOnly: true
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: cache
          {{- with .Values.cache.claim }}
          persistentVolumeClaim:
            claimName: {{ quote . }}
          {{- else }}
          emptyDir:
            sizeLimit: {{ .Values.cache.sizeLimit }}
          {{- end }}
        - name: convserve-config
          configMap:
            name: {{ include "convserve.name" . }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
