{{- if .Values.autoscaling.enabled -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "convserve.metadata" . | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "convserve.name" . }}
  minReplicas: {{ .Values.autoscaling.minReplicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric:
          name: convserve_mean_queue_seconds
        target:
          type: AverageValue
          averageValue: {{ int .Values.autoscaling.queueMilliseconds }}m
  # The autoscaler takes its metric to be proportional to the load, but a wait leaps from nothing to seconds as a
  # pod fills up. So it moves by one pod at a time.
  behavior:
    scaleUp:
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
    scaleDown:
      stabilizationWindowSeconds: 900
      policies:
        - {type: Pods, value: 1, periodSeconds: 600}
{{- end }}
