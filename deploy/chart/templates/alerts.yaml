{{- if .Values.alerts.enabled }}
{{- /* A ServiceMonitor gives every series these two labels. */}}
{{- $ours := printf "namespace=%q,service=%q" .Release.Namespace (include "convserve.name" .) }}
{{- $work := printf "%s,route=~\"predict|infer\"" $ours -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "convserve.metadata" . | nindent 2 }}
    {{- with .Values.alerts.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    - name: convserve
      rules:
        - alert: ConvserveDown
          expr: absent(convserve_model_ready{ {{- $ours -}} } == 1)
          for: 5m
          labels:
            severity: critical
            namespace: {{ .Release.Namespace | quote }}
            service: {{ include "convserve.name" . }}
          annotations:
            summary: No replica is serving a model.
        - alert: ConvserveFaulted
          # It looks back, because the liveness probe soon restarts the pod.
          expr: min_over_time(convserve_live{ {{- $ours -}} }[15m]) == 0
          labels:
            severity: warning
          annotations:
            summary: A replica's engine or one of its workers keeps failing.
        - alert: ConvserveErrors
          expr: >-
            sum by (namespace, service, model) (rate(convserve_requests_total{ {{- $work }},status=~"5.."}[5m]))
            / sum by (namespace, service, model) (rate(convserve_requests_total{ {{- $work -}} }[5m])) > 0.01
          for: 5m
          labels:
            severity: critical
          annotations:
            summary: Over 1% of a model's requests fail, time out or are refused.
        - alert: ConvserveShedding
          expr: sum by (namespace, service, model) (rate(convserve_shed_total{ {{- $ours -}} }[5m])) > 0
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: A model keeps refusing requests for lack of room.
        - alert: ConvserveSlowQueue
          expr: >-
            histogram_quantile(0.95,
            sum by (namespace, service, model, le) (rate(convserve_queue_seconds_bucket{ {{- $ours -}} }[5m])))
            > {{ divf .Values.alerts.queueMilliseconds 1000 }}
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: Requests wait long for a model, which needs more cores or more replicas.
{{- end }}
