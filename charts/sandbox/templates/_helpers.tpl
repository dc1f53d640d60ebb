{{- define "sandbox.image" -}}
{{ required "Set image.repository to an image that you built from images/kubernetes.Dockerfile." .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "sandbox.selector" -}}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "sandbox.labels" -}}
app.kubernetes.io/name: sandbox
{{ include "sandbox.selector" . }}
{{- end }}

{{/* Takes (list $ NAME-SUFFIX COMPONENT). */}}
{{- define "sandbox.metadata" -}}
{{- $root := first . -}}
name: {{ print $root.Release.Name (index . 1) | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels: {{- include "sandbox.labels" (list $root (last .)) | nindent 2 }}
{{- end }}

{{/* What holds for every container of the chart. */}}
{{- define "sandbox.unprivileged" -}}
runAsNonRoot: true
runAsUser: 1000
runAsGroup: 1000
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/* The part of a pod's spec that all share. Takes (list $ .Values.worker) or (list $ .Values.gateway). */}}
{{- define "sandbox.placement" -}}
{{- $own := last . -}}
enableServiceLinks: false
securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
tolerations:
  {{- range list "not-ready" "unreachable" }}
  - {key: node.kubernetes.io/{{ . }}, operator: Exists, effect: NoExecute, tolerationSeconds: {{ int $own.lostNodeSeconds }}}
  {{- end }}
  {{- range $own.tolerations }}
  - {{ toJson . }}
  {{- end }}
{{- range $key := list "nodeSelector" "affinity" "priorityClassName" "runtimeClassName" }}
{{- with get $own $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes .Values.volumes or .Values.gateway.storage. */}}
{{- define "sandbox.claim" -}}
accessModes: [{{ .accessMode }}]
resources: {requests: {storage: {{ quote .size }}}}
{{- with .storageClassName }}
storageClassName: {{ quote . }}
{{- end }}
{{- end }}

{{- define "sandbox.policyText" -}}
{{ kindIs "string" . | ternary . (toYaml .) | toJson }}
{{- end }}

{{/* The files of /etc/sandbox, as a ConfigMap's data. */}}
{{- define "sandbox.policyFiles" -}}
{{- with .Values.managedPolicy }}
managed.yaml: {{ include "sandbox.policyText" . }}
{{- end }}
{{- range .Values.policies }}
{{- if kindIs "map" . }}
offered-{{ .name }}.yaml: {{ include "sandbox.policyText" .policy }}
{{- end }}
{{- end }}
{{- end }}

{{- define "sandbox.policyOptions" -}}
{{- range .Values.policies }}
{{- if kindIs "map" . }}
- --policy={{ .name }}=/etc/sandbox/offered-{{ .name }}.yaml
{{- else }}
- --policy={{ . }}
{{- end }}
{{- end }}
{{- end }}
