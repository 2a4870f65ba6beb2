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

{{/* Flags and not variables, since the server refuses a flag that it does not know. */}}
{{- define "convserve.args" -}}
{{- range $name, $value := dict "device" "gpu.enabled" "port" "service.port" "api-key" "apiKey.secret" }}
{{- if hasKey $.Values.options $name }}
{{- fail (printf "set %s in place of options.%s" $value $name) }}
{{- end }}
{{- end -}}
- serve
- --device={{ ternary "cuda" "cpu" .Values.gpu.enabled }}
- --port=8000
{{- range $name, $value := .Values.options }}
{{- if kindIs "string" $value }}
- {{ printf "--%s=%s" $name $value | quote }}
{{- else if not (kindIs "bool" $value) }}
- --{{ $name }}={{ toJson $value }}{{/* which does not write 64000000 as 6.4e+07 */}}
{{- else if $value }}
- --{{ $name }}
{{- end }}
{{- end }}
{{- range .Values.models }}
- {{ quote . }}
{{- end }}
{{- end }}
