{{- /* sandbox/fleet/install_check.py explains this. Its rights last only while it runs.
A pod that failed stays, since an old Helm does not print its log. */}}
{{- define "sandbox.checkMetadata" -}}
{{ include "sandbox.metadata" (list (first .) "-check" "check") }}
annotations:
  helm.sh/hook: pre-install,pre-upgrade
  helm.sh/hook-weight: {{ last . | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  helm.sh/hook-output-log-policy: hook-failed
{{- end }}
{{- if .Values.check.enabled }}
{{- $name := print .Release.Name "-check" }}
{{- $program := list "tini" "--" "/opt/sandbox/bin/python" "-m" "sandbox.fleet.install_check" }}
{{- $metadata := include "sandbox.checkMetadata" (list . 0) | nindent 2 }}

{{- $trial := include "sandbox.workerPod" (dict "root" .) | fromYaml }}
{{- $_ := mergeOverwrite $trial (dict "apiVersion" "v1" "kind" "Pod" "spec" (dict "restartPolicy" "Never")) }}
{{- $_ := mergeOverwrite $trial.metadata (dict "generateName" (print $name "-") "namespace" .Release.Namespace) }}
{{- $_ := set $trial.metadata.labels "app.kubernetes.io/component" "check" }}
{{- $container := omit (first $trial.spec.containers) "startupProbe" }}
{{- $_ := set $container "command" (append $program "trial") }}
{{- $_ := set $container "args" (include "sandbox.policyOptions" . | fromYamlArray) }}
{{- $_ := set $trial.spec "containers" (list $container) }}
{{- range $trial.spec.volumes }}{{ with .configMap }}{{ $_ := set . "name" $name }}{{ end }}{{ end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- $metadata }}
data:
  trial-pod.json: {{ toJson $trial | toJson }}
  {{- include "sandbox.policyFiles" . | indent 2 }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- $metadata }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- $metadata }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, get, delete]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: v1
kind: Pod
metadata: {{- include "sandbox.checkMetadata" (list . 1) | nindent 2 }}
spec:
  {{- include "sandbox.placement" (list . .Values.gateway) | nindent 2 }}
  serviceAccountName: {{ $name }}
  restartPolicy: Never
  containers:
    - name: check
      image: {{ include "sandbox.image" . }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command: {{ toJson $program }}
      args: [watch, /etc/check/trial-pod.json, {{ quote .Values.check.timeoutSeconds }}]
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {cpu: "1", memory: 512Mi}
      securityContext:
        {{- include "sandbox.unprivileged" . | nindent 8 }}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: check, mountPath: /etc/check, readOnly: true}
  volumes:
    - {name: check, configMap: {name: {{ $name }}}}
{{- end }}
