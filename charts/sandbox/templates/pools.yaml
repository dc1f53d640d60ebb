{{- /* The gateway claims a pod by changing its `sandbox-state`. The Deployment then lets go of it, and makes another. */}}
{{- $pools := list (dict "id" "default" "warm" .Values.warm) }}
{{- range .Values.images }}
{{- if .warm }}
{{- if regexMatch "[*?[]" .name }}{{ fail (printf "A warm pool needs one image, and %s is a pattern." .name) }}{{ end }}
{{- $id := print .name " " (.workdir | default "") | sha256sum | trunc 8 }}
{{- $pools = append $pools (dict "id" $id "warm" .warm "image" .name "workdir" .workdir) }}
{{- end }}
{{- end }}
{{- range $pools }}
{{- $labels := merge (dict "sandbox-state" "warm" "sandbox-pool" .id) (include "sandbox.selector" (list $ "worker") | fromYaml) }}
{{- $pod := include "sandbox.workerPod" (dict "root" $ "image" .image "workdir" .workdir) | fromYaml }}
{{- $_ := mergeOverwrite $pod.metadata.labels $labels }}
{{- /* A running pod sees a changed policy only after a minute or so. A new pool has it at once. */}}
{{- $_ := set $pod.metadata.annotations "checksum/policies" (include "sandbox.policyFiles" $ | sha256sum) }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "sandbox.metadata" (list $ (print "-pool-" .id) "worker") | nindent 2 }}
spec:
  replicas: {{ int .warm }}
  revisionHistoryLimit: 0
  strategy: {rollingUpdate: {maxSurge: 100%, maxUnavailable: 100%}}
  selector: {matchLabels: {{ toJson $labels }}}
  template: {{- toYaml $pod | nindent 4 }}
{{- end }}
