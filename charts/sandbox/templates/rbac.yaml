{{- $metadata := include "sandbox.metadata" (list . "-gateway" "gateway") | nindent 2 -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- $metadata }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- $metadata }}
rules:
  # To follow the workers, to start a cold one, to claim a warm one, and to end one.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, patch, delete]
  # For its uid, by which it owns the claimed pods.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ .Release.Name }}-templates]
    verbs: [get]
  {{- if .Values.volumes.enabled }}
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [list, create, delete]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-gateway}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-gateway, namespace: {{ quote .Release.Namespace }}}
