apiVersion: v1
kind: Service
metadata:
  {{- include "convserve.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "convserve.selector" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.service.port }}
      targetPort: http
    {{- with get .Values.options "grpc-port" }}
    - name: grpc
      port: {{ int . }}
      targetPort: grpc
      appProtocol: kubernetes.io/h2c
    {{- end }}
