{{- define "convserve.name" -}}
{{ ternary .Release.Name (printf "%s-convserve" .Release.Name) (contains "convserve" .Release.Name) }}
{{- end }}

{{- define "convserve.selector" -}}
app.kubernetes.io/name: convserve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "convserve.labels" -}}
{{ include "convserve.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "convserve.metadata" -}}
name: {{ include "convserve.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "convserve.labels" . | nindent 2 }}
{{- end }}

{{/* A reference to the entry that `apiKey` or `hubToken` names. */}}
{{- define "convserve.secretKey" -}}
{{ dict "name" .secret "key" .key | toJson }}
{{- end }}

{{/* The server's --config. As flags, the options would win over those of each model. */}}
{{- define "convserve.config" -}}
{{ merge (dict "models" (.Values.models | default list)) .Values.options | toYaml }}
{{- end }}

{{- define "convserve.args" -}}
{{- range $name, $value := dict "device" "gpu.enabled" "port" "service.port" "api-key" "apiKey.secret" }}
{{- if hasKey $.Values.options $name }}
{{- fail (printf "set %s in place of options.%s" $value $name) }}
{{- end }}
{{- end -}}
- serve
- --device={{ ternary "cuda" "cpu" .Values.gpu.enabled }}
- --port=8000
- --config=/etc/convserve/config.yaml
{{- end }}
