apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "convserve.metadata" . | nindent 2 }}
data:
  config.yaml: |
    {{- include "convserve.config" . | nindent 4 }}
